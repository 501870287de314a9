"""A LoRA's kernels, forward and backward, against the same formula in float64."""

import pytest
import torch

import bitlathe as bl
from bitlathe.ops._low_rank import add_low_rank
from support.guard import guarded
from tiny_models import error

# Rows, columns, rank and outputs: below, at and above the tiles, and enough for a team.
SIZES = [(1, 5, 1, 3), (3, 64, 8, 64), (7, 1100, 11, 1000), (37, 50, 20, 300)]


def operands(rows, columns, rank, outputs, dtypes=(torch.float32,) * 2):
    shapes = (rows, outputs), (rows, columns), (rank, columns), (outputs, rank)
    types = (dtypes[0], dtypes[0], dtypes[1], dtypes[1])
    return [guarded(torch.randn(s).to(t)) for s, t in zip(shapes, types, strict=True)]


def check(sizes, dtypes, tolerance):
    y, *inputs = operands(*sizes, dtypes)
    ours = [each.requires_grad_() for each in inputs]
    x, down, up = exact = [each.detach().double().requires_grad_() for each in inputs]
    expected, dy = y.double() + 0.3 * x @ down.T @ up.T, guarded(torch.randn_like(y))
    (choice,) = bl.explain(add_low_rank, y, *ours, 0.3)
    assert error(y, expected) < tolerance
    wanted = torch.autograd.grad(expected, exact, dy.double())
    for found, each in zip(torch.autograd.grad(y, ours, dy), wanted, strict=True):
        assert error(found, each) < tolerance
    return choice.kernel


def test_results_and_gradients_are_as_exact_as_float32(isa):
    for sizes in SIZES:
        assert check(sizes, (torch.float32, torch.float32), 1e-6) == f"low_rank.{isa}"


def test_a_half_model_with_float_adapters_and_the_reference():
    assert check(SIZES[3], (torch.bfloat16, torch.float32), 0.004) != "low_rank.reference"
    with bl.limit_isa("reference"):
        assert check(SIZES[3], (torch.float32, torch.float16), 0.001) == "low_rank.reference"


@torch.no_grad()
def test_a_row_does_not_depend_on_its_batch():
    y, x, down, up = operands(37, 1100, 11, 1000)
    alone = add_low_rank(y[5:6].clone(), x[5:6], down, up, 2)
    assert torch.equal(alone, add_low_rank(y, x, down, up, 2)[5:6])


@pytest.mark.parametrize("scale", [0.5, 0])
def test_second_derivatives(scale):
    def second(add):
        torch.manual_seed(0)
        y, *inputs = (each.requires_grad_() for each in operands(4, 16, 2, 8))
        loss = add(y.clone(), *inputs).square().sum()
        firsts = torch.autograd.grad(loss, inputs, create_graph=True)
        return torch.autograd.grad(sum(first.square().sum() for first in firsts), inputs)

    expected = second(lambda y, x, down, up: y + x @ down.T @ up.T * scale)
    found = second(lambda *tensors: add_low_rank(*tensors, scale))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-2)
