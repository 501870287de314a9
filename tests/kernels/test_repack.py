"""Reading a checkpoint's codes into panels, against packing them in PyTorch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import bitlathe as bl
from support.guard import guarded


@pytest.mark.parametrize("number", ["uint1", "int3", "int4", "int8", "int13"])
@settings(max_examples=8)
@given(
    stack=st.sampled_from([(), (3,)]),
    rows=st.sampled_from([1, 15, 16, 33]),
    columns=st.sampled_from([1, 31, 32, 100, 4100]),
)
def test_it_gives_the_same_bytes(isa, number, stack, rows, columns):
    weight = bl.QWeight.from_float(torch.randn(*stack, rows, columns), number)
    data = guarded(weight._to_canonical())
    (choice,) = bl.explain(bl.QWeight._from_canonical, data)
    assert choice.kernel == f"repack.{isa}"
    assert torch.equal(bl.QWeight._from_canonical(data)._buffer, weight._buffer)
    with bl.limit_isa("reference"):
        assert torch.equal(bl.QWeight._from_canonical(data)._buffer, weight._buffer)
