"""Attention that is spelled out in products becomes one kernel, unless it is something else."""

import math

import pytest
import torch

import bitlathe as bl
from graph.test_padding import RIGHT, models, run
from support.plans import check, thorough
from tiny_models import error


def attention(scoring, weighing=lambda scores: scores.softmax(-1)):
    def attend(x, bias, hidden):
        query, key, value = x.unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        weights = weighing(scoring(query @ key.mT, bias, hidden))
        return (weights @ value).transpose(1, 2).flatten(2)

    return attend


def kernels(function, batch=3, dtype=torch.float32, **options):
    torch.manual_seed(0)
    x, bias = torch.randn(batch, 9, 48, dtype=dtype), torch.randn(2, 9, 9, dtype=dtype)
    hidden = torch.arange(9) >= torch.arange(9, 9 - batch, -1).view(-1, 1, 1, 1)
    return [c.op for c in check(function, x, bias, hidden, **options) if c.op != "plan"]


SCORINGS = {
    "bias and mask": lambda s, bias, hidden: (s / 3 + bias).masked_fill(hidden, -math.inf),
    "plain": lambda s, bias, hidden: s,
    "scaled last": lambda s, bias, hidden: 0.5 * torch.where(~hidden, s - bias, -1e9),
    "added": lambda s, bias, hidden: hidden * -1e4 + s * 0.3,
}


@pytest.mark.parametrize("batch", [3, pytest.param(1, marks=thorough)])
@pytest.mark.parametrize("scoring", SCORINGS)
def test_it_is_one_kernel_with_no_copies(scoring, batch):
    *masking, last = kernels(attention(SCORINGS[scoring]), batch)
    assert last == "attention" and set(masking) == ({"loop"} if scoring != "plain" else set())


@thorough
def test_in_bfloat16():
    function = attention(SCORINGS["bias and mask"], lambda s: s.float().softmax(-1).to(s.dtype))
    assert "attention" in kernels(function, dtype=torch.bfloat16, tolerance=0.04)


@pytest.mark.parametrize(
    "function",
    [
        attention(lambda s, bias, hidden: s.tanh()),
        attention(lambda s, bias, hidden: s * bias),
        attention(lambda s, bias, hidden: s.masked_fill(hidden, -2.0)),
        attention(lambda s, bias, hidden: s + s.mT),
        attention(lambda s, bias, hidden: s.mT / 2),
        attention(SCORINGS["plain"], lambda scores: scores.softmax(-2)),
        attention(SCORINGS["plain"], lambda scores: scores.softmax(-1).mT),
    ],
    ids=["capped", "gated", "filled", "symmetric", "transposed", "over queries", "read across"],
)
def test_what_only_looks_like_it_stays(function):
    assert "attention" not in kernels(function)


def test_attention_whose_result_is_the_scores_of_another():
    def twice(query, key, value):
        return ((query @ key.mT / 4).softmax(-1) @ value).softmax(-1) @ value.mT

    assert "attention" in {choice.op for choice in check(twice, *torch.randn(3, 2, 12, 8))}


def test_a_filled_score_may_have_been_nan():
    def cosines(query, key, hidden):
        scores = query @ (key / key.norm(dim=-1, keepdim=True)).mT
        return scores.masked_fill(hidden, -math.inf).softmax(-1) @ key

    (query, key), hidden = torch.randn(2, 2, 12, 8), torch.arange(12) > 8
    choices = check(cosines, query, key * ~hidden[:, None], hidden)
    assert "attention" in {choice.op for choice in choices}


def test_mpnet_attends_to_real_tokens_only():
    model, eager = models("AutoModelForSequenceClassification", "mpnet")
    logits, has_skipped = run(model, RIGHT)
    assert has_skipped and error(logits, run(eager, RIGHT)[0]) < 1e-3
    assert "attention" in {c.op for c in bl.explain(model, input_ids=RIGHT + 4)}
