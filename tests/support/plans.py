"""Checking a compiled function against PyTorch."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import bitlathe as bl
from support import THOROUGH

thorough = pytest.mark.skipif(not THOROUGH, reason="tracing is slow: set BITLATHE_THOROUGH=1")


def left_to_pytorch(function, *args, **kwargs):
    return [c.op for c in bl.explain(function, *args, **kwargs) if c.kernel == "pytorch"]


def is_native(choices):
    return all(choice.kernel != "pytorch" for choice in choices)


def planned(function, *args, **kwargs):
    """The result of a call that must run as native plans, with no whole graph left to PyTorch."""
    results = []
    choices = bl.explain(lambda: results.append(function(*args, **kwargs)))
    assert {c.kernel for c in choices if c.op == "plan"} == {"plan.native"}, choices
    return results[0]


def check(function, *args, tolerance=1e-4, dynamic=False):
    """Results, their strides, and what becomes of the arguments. Returns the kernel choices."""
    compiled, results = torch.compile(function, backend="bitlathe", dynamic=dynamic), []
    ours, theirs = (tree_map_only(torch.Tensor, _twin, args) for _ in range(2))
    choices = bl.explain(lambda: results.append(compiled(*ours)))
    torch.testing.assert_close(
        (results[0], ours),
        (function(*theirs), theirs),
        rtol=tolerance,
        atol=tolerance,
        equal_nan=True,
    )
    whole = [c.rejected for c in choices if (c.op, c.kernel) == ("plan", "pytorch")]
    assert not whole
    assert choices, "no plan ran"
    return choices


def _twin(x):
    return x if 0 in x.stride() else x.new_empty_strided(x.shape, x.stride()).copy_(x)
