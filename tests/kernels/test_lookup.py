"""The generated row decoder against the reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bitlathe as bl
from bitlathe.kernels.problems.linear import LookupProblem
from bitlathe.kernels.tables.lookup import EMBEDDING
from support.guard import guarded

CASES = [
    (bl.Scheme("int8"), torch.float32),
    (bl.Scheme("int4"), torch.bfloat16),
    (bl.Scheme("int4", group_size=12), torch.float16),
]


@pytest.mark.parametrize(("scheme", "dtype"), CASES)
@given(
    rows=st.sampled_from([1, 15, 16, 17, 50]),
    columns=st.sampled_from([1, 31, 32, 33, 1000]),
    edge=st.sampled_from(["start", "end"]),
)
def test_picked_rows_between_guard_pages(isa, scheme, dtype, rows, columns, edge):
    weight = bl.QWeight.from_float(torch.randn(rows, columns).to(dtype), scheme)
    picks = guarded(torch.tensor([rows - 1, 0, *torch.randint(rows, (40,))]), at=edge)
    out = guarded(torch.zeros(len(picks), columns, dtype=dtype), at=edge)
    choice, kernel = EMBEDDING.choose(LookupProblem(weight._header.format, dtype, "cpu"))
    kernel(weight._layout, guarded(weight._buffer, at=edge), picks, out)
    assert choice.target == isa
    with bl.limit_isa("reference"):
        assert torch.equal(out, weight.dequantize()[picks])


def test_a_stack_dequantizes_as_its_matrices_do(isa):
    floats = torch.randn(2, 3, 17, 40)
    alone = [bl.QWeight.from_float(matrix).dequantize() for matrix in floats.flatten(0, 1)]
    assert torch.equal(bl.QWeight.from_float(floats).dequantize().flatten(0, 1), torch.stack(alone))


@pytest.mark.parametrize("limit", ["portable", "reference"])
def test_the_largest_halves_stay_finite(limit):
    floats = torch.tensor([[-65504.0, 65504.0] * 6]).half()
    with bl.limit_isa(limit):
        found = bl.QWeight.from_float(floats, CASES[2][0]).dequantize()
    torch.testing.assert_close(found, floats, rtol=0.01, atol=0)
