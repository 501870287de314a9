"""The bool-valued modes, against torch."""

import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import bitlathe as bl
from support.guard import guarded

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.int32, torch.int16, torch.int8, torch.uint8]
COMPARISONS = {"eq": torch.eq, "neq": torch.ne, "lt": torch.lt, "leq": torch.le}


def awkward_values(dtype):
    if dtype == torch.bool:
        return torch.rand(67) < 0.5
    if dtype in INTEGERS:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        edges = torch.tensor([low, low + 1, 0, 1, high - 1, high])
        return torch.cat([edges, torch.randint(low, high, (61,))]).to(dtype)
    info = torch.finfo(dtype)
    edges = torch.tensor(
        [0, info.tiny / 4, info.tiny, 1, 1 + info.eps, info.max, math.inf, math.nan]
    )
    return torch.cat([edges, -edges, torch.randn(51)]).to(dtype)


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, torch.bool], ids=str)
@pytest.mark.parametrize("mode", COMPARISONS)
def test_comparisons(mode, dtype, isa):
    x = awkward_values(dtype)
    out = bl.ops.elementwise(mode, x[:, None], x)
    assert out.dtype == torch.bool
    assert torch.equal(out.view(torch.uint8), COMPARISONS[mode](x[:, None], x).to(torch.uint8))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("mode", ["isnan", "isinf"])
def test_classes_of_floats(mode, dtype, isa):
    every_half = torch.arange(-(2**15), 2**15).short().view(dtype)
    x = torch.cat([every_half, awkward_values(dtype)])
    assert torch.equal(bl.ops.elementwise(mode, x), getattr(torch, mode)(x))


def test_unusual_tensors():
    class Subclass(torch.Tensor):
        pass

    x = torch.randn(40)
    negated = torch.complex(x, x).conj().imag
    for y in (negated, torch.nn.Parameter(-x), (-x).as_subclass(Subclass)):
        assert torch.equal(bl.ops.elementwise("lt", x, y), x < 0)
    assert bl.ops.elementwise("isnan", x.to("meta")).is_meta


def test_a_repeated_call_notices_all_that_has_changed():
    x, y = torch.randn(2, 6, 6)
    negated = torch.complex(y, y).conj().imag
    for other in (y, y.T, torch.complex(y, y).imag, negated, y[0], y[:, :1], x, y):
        assert torch.equal(bl.ops.elementwise("lt", x, other), x < other)
    assert torch.equal(make_fx(lambda *t: bl.ops.elementwise("lt", *t))(x, y)(y, x), y < x)
    with bl.limit_isa("reference"):
        assert bl.explain(bl.ops.elementwise, "lt", x, y)[0].target == "reference"
    for wrong in (y.half(), y.to_sparse(), y.to("meta"), 1):
        with pytest.raises((ValueError, TypeError)):
            bl.ops.elementwise("lt", x, wrong)
    y.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        bl.ops.elementwise("lt", x, y)


@pytest.mark.parametrize("length", [127, 8192, 8193, 5 * 8192 + 200])
def test_long_runs_of_bytes(length, isa):
    x, y = (guarded(torch.randint(-3, 3, (length,), dtype=torch.int8), at="end") for _ in range(2))
    assert torch.equal(bl.ops.elementwise("lt", x, y), x < y)
