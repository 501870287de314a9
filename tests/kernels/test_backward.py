"""The backward pass of a linear layer, from packed weights, against the decoded matrix."""

import pytest
import torch

import bitlathe as bl
from support import THOROUGH
from support.guard import guarded

SCHEMES = [bl.Scheme("int8", hadamard=True, svd_rank=3), bl.Scheme("int4")]
if THOROUGH:
    SCHEMES += [bl.Scheme(name) for name in ("int8", "nf4", "fp8", "bf16", "int12")]


def gradient(weight, dy):
    """For the input, and the choice of the kernel that found it."""
    x = torch.zeros(*dy.shape[:-1], weight.shape[-1], dtype=dy.dtype, requires_grad=True)
    y = bl.ops.linear(x, weight)
    (choice,) = bl.explain(y.backward, dy)
    return x.grad, choice


def error(weight, dy):
    found, choice = gradient(weight, dy)
    expected = dy.double() @ weight.dequantize(torch.float32).double()
    return (found - expected).norm() / expected.norm(), choice


def guarded_weight(shape, scheme):
    weight = bl.QWeight.from_float(torch.randn(shape), scheme)
    return bl.QWeight(weight._header, guarded(weight._buffer))


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_gradients_are_as_exact_as_float32(isa, scheme):
    for rows, outputs, columns in [(1, 5, 4), (13, 49, 300), (200, 1100, 52)]:
        weight = guarded_weight((outputs, columns), scheme)
        found, choice = error(weight, guarded(torch.randn(rows, outputs)))
        assert choice.kernel == f"linear_backward.floats.{isa}"
        assert found < 1e-6


def test_rounding_is_an_option(isa):
    weight, dy = guarded_weight((1100, 300), SCHEMES[0]), guarded(torch.randn(21, 1100))
    dy[3] *= 1e-20
    with bl.round_gradients():
        found, choice = error(weight, dy)
        assert torch.equal(gradient(weight, dy[3:4])[0], gradient(weight, dy)[0][3:4])
        assert error(weight, dy[3:4])[0] < 0.015
        with bl.round_gradients(False):
            assert error(weight, dy)[0] < 1e-6
    assert choice.target == isa
    assert 0.001 < found < 0.015


def test_a_classifier_keeps_its_small_gradients():
    weight = bl.QWeight.from_float(torch.randn(600, 32) + 3, "int4")
    dy = torch.full((5, 600), 1 / 600) - torch.eye(5, 600)
    with bl.round_gradients():
        found, choice = error(weight, dy)
    assert "route int16" in choice.problem
    assert found < 0.02


def test_a_stack_in_bfloat16():
    weight = bl.QWeight.from_float(torch.randn(3, 40, 64), "int4")
    found, choice = error(weight, torch.randn(3, 9, 40).bfloat16())
    assert choice.target != "reference"
    assert found < 0.004


def test_the_reference_serves_what_generated_code_does_not():
    weight = bl.QWeight.from_float(torch.randn(20, 64), "int4")
    found, choice = error(weight, torch.randn(2, 3, 20, dtype=torch.float64))
    assert (choice.kernel, found < 1e-6) == ("linear_backward.reference", True)
