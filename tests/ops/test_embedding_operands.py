import pytest
import torch

import bitlathe as bl
from bitlathe.ops import embedding

INDICES = torch.tensor([[0, 49, 7], [7, 16, 15]])


@pytest.fixture(scope="module")
def table():
    return bl.QWeight.from_float(torch.randn(50, 37))


@pytest.mark.parametrize(
    "indices",
    [INDICES, INDICES.int(), INDICES.T, INDICES[0, 1], INDICES[:0], torch._neg_view(-INDICES)],
)
def test_rows_are_those_of_the_decoded_table(table, indices):
    assert torch.equal(embedding(indices, table), table.dequantize()[indices.resolve_neg()])


def test_vmap(table):
    rows = torch.vmap(lambda indices: embedding(indices, table), in_dims=1)(INDICES)
    assert torch.equal(rows, embedding(INDICES.T, table))


@pytest.mark.parametrize(
    ("indices", "kind", "message"),
    [
        (INDICES + 1, IndexError, "index 50 is out of range"),
        (INDICES - 1, IndexError, "index -1 is out of range"),
        (torch.tensor([50]), IndexError, "index 50 is out of range"),
        (torch.arange(-1, 50), IndexError, "index -1 is out of range"),
        (INDICES.float(), TypeError, "not float32"),
        (INDICES.bool(), TypeError, "not bool"),
        (INDICES.to("meta"), ValueError, "on meta"),
        ([1, 2], TypeError, "must be a tensor"),
    ],
)
def test_bad_indices_are_named(table, indices, kind, message):
    with pytest.raises(kind, match=message):
        embedding(indices, table)


def test_a_stack_is_no_table():
    with pytest.raises(ValueError, match="two axes"):
        embedding(INDICES, bl.QWeight.from_float(torch.randn(2, 50, 8)))
