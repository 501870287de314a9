"""The product of a mixture of experts: each matrix of a stack takes the next run of rows."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from torch import Tensor

from bitlathe.ops._linear import linear
from bitlathe.ops._qweight import QWeight
from bitlathe.ops._registry import define, header_of, weight_of


def grouped_linear(
    x: Tensor, ends: Tensor, outputs: int, matrix: Callable[[int], QWeight]
) -> Tensor:
    """Expert `e` takes the rows up to `ends[e]`. Any after the last end give zeros."""
    out = x.new_zeros(len(x), outputs)
    for expert, (start, stop) in enumerate(pairwise([0, *ends.tolist()])):
        if start < stop:
            out[start:stop] = linear(x[start:stop], matrix(expert))
    return out


def _run_op(x: Tensor, buffer: Tensor, ends: Tensor, description: str) -> Tensor:
    header = header_of(description)
    count, outputs, columns = header.shape
    one = replace(header, shape=(outputs, columns)).to_json()
    return grouped_linear(x, ends, outputs, lambda e: weight_of(buffer.view(count, -1)[e], one))


def _allocate(x: Tensor, buffer: Tensor, ends: Tensor, description: str) -> Tensor:
    return x.new_empty(x.shape[0], header_of(description).shape[1])


GROUPED_LINEAR_OP = define(
    "grouped_linear(Tensor x, Tensor weight, Tensor ends, str description) -> Tensor",
    _run_op,
    _allocate,
)
