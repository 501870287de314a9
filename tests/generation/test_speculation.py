"""Drafts save passes and change nothing else. Neither does the company that a request keeps."""

import itertools

import numpy as np
import pytest
import torch

import bitlathe as bl
from bitlathe.generation import batch
from bitlathe.generation.drafts import Costs, Experience, Lookup
from bitlathe.generation.sampling import Policy, Sampling
from support.generation import DETAILS, explained, native
from tiny_models import TOKENS, causal_model


@pytest.fixture(scope="module")
def model():
    """The default scheme, whose rounding would amplify the slightest difference."""
    return bl.compile(bl.quantize(causal_model(num_hidden_layers=2, eos_token_id=None)))


@pytest.fixture(autouse=True)
def _no_clock(monkeypatch):
    monkeypatch.setattr(batch, "perf_counter", itertools.count().__next__)


def plain(model, *args, **options):
    try:
        return native(bl.compile(model, speculate=False), *args, **options)
    finally:
        bl.compile(model)


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 2, "temperature": 0.05}])
def test_every_logit_is_the_same_with_and_without(model, options):
    options = {"max_new_tokens": 300, **DETAILS, **options}
    (expected, steps), (ours, passes) = (
        run(model, TOKENS[:1], **options) for run in (plain, native)
    )
    assert steps == 300 and passes < 200
    assert torch.equal(ours.sequences, expected.sequences)
    assert torch.equal(torch.stack(ours.logits), torch.stack(expected.logits))
    assert torch.equal(ours.cache.layers[1].values, expected.cache.layers[1].values)


def test_prompt_lookup_and_an_assistant_take_the_same_path(model):
    expected, _ = plain(model, TOKENS[1:], max_new_tokens=60)
    ours, passes = plain(model, TOKENS[1:], max_new_tokens=60, prompt_lookup_num_tokens=3)
    assert torch.equal(ours, expected) and passes < 60
    ours, passes = plain(model, TOKENS[1:], max_new_tokens=60, assistant_model=model)
    assert torch.equal(ours, expected) and passes < 15


def test_an_assistant_that_cannot_help_is_named(model):
    other = causal_model(vocab_size=64)
    _, (choice,) = explained(model, TOKENS[:1], max_new_tokens=2, assistant_model=other)
    assert "not by the assistant: it has another vocabulary" in choice.problem


def test_drafts_stop_when_they_fail_and_resume_when_they_would_not():
    lookup, costs, text, counts = Lookup(Experience()), Costs(), [0], []
    for token in [*np.random.default_rng(0).integers(0, 40, 400).tolist(), *[*range(50, 70)] * 2]:
        text.append(token)
        counts.append(costs.best_count(1, [chance for _, chance in lookup.propose(text, 15)]))
    assert np.mean(counts[300:400]) < 0.5 and counts[-1] >= 8


@pytest.mark.parametrize(("row_cost", "drafts"), [(0.01, 2), (0.45, 0)])
def test_drafts_are_few_where_rows_prove_dear(row_cost, drafts):
    costs, chances = Costs(), [0.3, 0.09]
    for step in range(12):
        rows = 1 + (step and costs.best_count(1, chances))
        costs.note(rows, 0.04 * (1 + row_cost * (rows - 1)))
    assert costs.best_count(1, chances) == drafts


def test_requests_join_and_leave_a_running_batch(model):
    decoder, _ = model.generate.decoders.open("int16")

    def job(prompt, tokens):
        policy = Policy(criteria=[lambda ids, _: ids.shape[1] == len(prompt) + tokens])
        sequence = decoder.sequence(list(prompt))
        sequence.drafter, sequence.limit = Lookup(Experience()), len(prompt) + tokens
        return Sampling([sequence], np.array([prompt]), policy)

    requests = [(range(3, 9), 30), (range(10, 120), 9), ([7], 20), (range(50, 60), 40)]
    *jobs, abandoned = (job(*request) for request in requests)
    running = batch.Batch(decoder, [abandoned], pass_tokens=32)
    for newcomer in jobs:
        running.step()
        running.jobs.append(newcomer)
    running.jobs.remove(abandoned)
    running.run()
    assert running.passes < 40 and not abandoned.is_done
    for done, (prompt, tokens) in zip(jobs, requests, strict=False):
        expected, _ = plain(model, torch.tensor([list(prompt)]), max_new_tokens=tokens)
        assert done.ids.tolist() == expected.tolist()
