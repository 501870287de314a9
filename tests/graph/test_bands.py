"""Chains that run a band of rows at a time give what their steps give one after another."""

import copy

import pytest
import torch
from torch import nn

import bitlathe as bl
from bitlathe.graph import plan
from integrations.test_architectures import tiny_model


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def run(model, *args, **kwargs):
    """Its result, and what each of its chains says of itself."""
    results = []
    choices = bl.explain(lambda: results.append(model(*args, **kwargs)))
    return results[0], [choice.problem for choice in choices if choice.op == "bands"]


def both_ways(model, monkeypatch, *args, **kwargs):
    """Two compiled copies, which have met this input. The second has no chains."""
    banded, plain = (bl.compile(copy.deepcopy(model)) for _ in range(2))
    banded(*args, **kwargs)
    with monkeypatch.context() as patch:
        patch.setattr(plan, "in_bands", lambda graph: graph.nodes)
        assert not run(plain, *args, **kwargs)[1]
    return banded, plain


def test_an_encoder_runs_by_samples_for_any_batch_and_team(monkeypatch, threads):
    def inputs(batch, length):
        tokens = torch.arange(batch * length).view(batch, length) % 120 + 4
        mask = torch.arange(length) < length - torch.arange(batch)[:, None] % 3
        return {"input_ids": tokens, "attention_mask": mask.long(), "output_hidden_states": True}

    model = bl.quantize(tiny_model("AutoModel", "bert"))
    banded, plain = both_ways(model, monkeypatch, **inputs(2, 9))
    for team in (1, 2, 3):
        threads(team)
        # Too few rows; even shares; an odd sample out; whole bands and low ones.
        for shape in ((2, 9), (6, 70), (13, 70), (101, 17)):
            found, chains = run(banded, **inputs(*shape))
            assert any(chain.endswith("band of samples") for chain in chains)
            expected = plain(**inputs(*shape)).hidden_states
            assert all(map(torch.equal, found.hidden_states, expected))


class Mixing(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.second, self.between = nn.Linear(64, 96), nn.Linear(96, 64), between

    def forward(self, x):
        hidden = self.first(x).relu()
        return self.second(self.between(hidden)) + x, hidden


@pytest.mark.parametrize(
    ("between", "chains"),
    [
        (lambda x: x.softmax(1), 1),
        (lambda x: x.flip(0), 2),
        (lambda x: x - x[:1], 2),
        (lambda x: x.T.reshape(x.shape), 2),
    ],
    ids=["along a row", "gathered", "broadcast", "transposed"],
)
def test_a_chain_ends_where_a_row_reads_another(between, chains, monkeypatch):
    torch.manual_seed(0)
    x = torch.randn(1001, 64)
    banded, plain = both_ways(bl.quantize(Mixing(between).eval()), monkeypatch, x)
    found, lines = run(banded, x)
    assert len(lines) == chains and all(map(torch.equal, found, plain(x)))


def test_few_rows_have_no_chain():
    model = bl.compile(bl.quantize(nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 64))))
    assert not run(model, torch.randn(8, 64))[1]
