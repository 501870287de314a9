"""Operators that move elements: gathers, and those whose indices follow from the position.

torch's tracers spell interpolation out in gathers, so these rules serve it too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import Any

import torch

from bitlathe.graph.lowering.pointwise import floor_quotient
from bitlathe.graph.lowering.rule import (
    Rule,
    operand,
    pointwise_loop,
    positions,
    require,
    result_of,
)
from bitlathe.graph.nodes import Call, Node
from bitlathe.graph.sizes import Size, size_of
from bitlathe.graph.views import FAULT, View
from bitlathe.kernels.expressions import Expression, apply, checked, gather, load, where

I64 = torch.int64


def index_of(
    indices: View, shape: Sequence[Size], size: Size, *, wraps: bool = False
) -> Expression:
    """Indices into an axis of that size. If it `wraps`, negative ones count from the end."""
    require(indices.dtype in (I64, torch.int32), "its indices are not int64 or int32")
    require(size != 0, "there is nothing to pick")
    bounds = (operand(n, shape, I64) for n in (-size if wraps else 0, size))
    return checked(load(FAULT.base(shape, [0] * len(shape))), operand(indices, shape, I64), *bounds)


def picked(
    x: View,
    shape: Sequence[Size],
    indices: Mapping[int, Expression],
    places: Sequence[int] | None = None,
) -> Expression:
    """`x` with some axes indexed. The others go to these `places` in `shape`, or keep their own."""
    others = [axis for axis in range(len(x.shape)) if axis not in indices]
    kept = dict(zip(others if places is None else places, others, strict=True))
    strides = [x.strides[kept[axis]] if axis in kept else 0 for axis in range(len(shape))]
    steps = (index * operand(x.strides[axis], shape, I64) for axis, index in indices.items())
    return gather(load(x.base(shape, strides)), reduce(add, steps))


def _index(call: Call, x: View, indices: Sequence[View | None], wraps: bool = True) -> list[Node]:
    """As in NumPy, the indices' axes replace those that they index if these are neighbours, and
    otherwise come first."""
    out, given = result_of(call), {n: each for n, each in enumerate(indices) if each is not None}
    rank = len(out.shape) - len(x.shape) + len(given)
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0
    expressions = {}
    for axis, each in given.items():
        for _ in out.shape[first + rank :]:
            each = each.inserted(len(each.shape), 1)
        expressions[axis] = index_of(each, out.shape, x.shape[axis], wraps=wraps)
    places = [axis for axis in range(len(out.shape)) if not first <= axis < first + rank]
    return [pointwise_loop(out, picked(x, out.shape, expressions, places))]


def _embedding(call: Call, table: View, indices: View, *_: Any) -> list[Node]:
    return _index(call, table, [indices], wraps=False)


def _index_select(call: Call, x: View, axis: int, indices: View) -> list[Node]:
    require(x.shape and len(indices.shape) <= 1, "it has no axis, or its indices have several")
    listed = indices if indices.shape else indices.inserted(0, 1)
    return _index(call, x, [*[None] * (axis % len(x.shape)), listed], wraps=False)


def _gather(call: Call, x: View, axis: int, indices: View, *_: Any) -> list[Node]:
    require(len(x.shape) == len(indices.shape) > 0, "it has no axis")
    out, axis = result_of(call), axis % len(x.shape)
    index = index_of(indices, out.shape, x.shape[axis])
    return [pointwise_loop(out, picked(x, out.shape, {axis: index}))]


def _reflected(place: Expression, last: Expression) -> Expression:
    return last - apply("abs", last - apply("abs", place))


def _wrapped(place: Expression, last: Expression) -> Expression:
    return place - floor_quotient(place, last + 1) * (last + 1)


def clamped(place: Expression, last: Expression) -> Expression:
    return apply("minimum", apply("maximum", place, 0), last)


def _pad(fold: Any, call: Call, x: View, edges: Sequence[Size], *_: Any) -> list[Node]:
    """Clamping keeps a reflection within the tensor, however wide the edges are."""
    out, indices = result_of(call), {}
    for number, before in enumerate(edges[::2]):
        axis = len(x.shape) - 1 - number
        last = operand(size_of(x.shape[axis] - 1), out.shape, I64)
        indices[axis] = clamped(fold(positions(out.shape, axis, -before), last), last)
    return [pointwise_loop(out, picked(x, out.shape, indices))]


def _roll(call: Call, x: View, shifts: Sequence[Size], axes: Sequence[int]) -> list[Node]:
    require(len({n % len(x.shape) for n in axes}) == len(shifts), "it flattens, or repeats an axis")
    out, indices = result_of(call), {}
    for shift, axis in zip(shifts, (n % len(x.shape) for n in axes), strict=True):
        last = operand(size_of(x.shape[axis] - 1), out.shape, I64)
        indices[axis] = _wrapped(positions(out.shape, axis, -shift), last)
    return [pointwise_loop(out, picked(x, out.shape, indices))]


def _flip(call: Call, x: View, axes: Sequence[int]) -> list[Node]:
    for axis in (n % len(x.shape) for n in axes if x.shape):
        strides = [-step if n == axis else step for n, step in enumerate(x.strides)]
        last = x.narrowed(axis, x.shape[axis] - 1, x.shape[axis])
        x = replace(last, strides=tuple(strides))
    return [pointwise_loop(result_of(call), load(x))]


def _repeat(call: Call, x: View, _: Any) -> list[Node]:
    """Each axis is split into copies and their elements, and `x` is broadcast over the copies."""
    out = result_of(call)
    x = x.expanded((*[1] * (len(out.shape) - len(x.shape)), *x.shape))
    for axis in reversed(range(len(x.shape))):
        out = out.split(axis, x.shape[axis])
        x = x.inserted(axis, out.shape[axis])
    return [pointwise_loop(out, load(x))]


def _triangle(op: str, call: Call, x: View, diagonal: Size) -> list[Node]:
    out, last = result_of(call), len(x.shape) - 1
    is_kept = apply(op, positions(out.shape, last), positions(out.shape, last - 1, diagonal))
    return [pointwise_loop(out, where(is_kept, load(x), operand(0, out.shape, x.dtype)))]


RULES: dict[str, Rule] = {
    **dict.fromkeys(("index", "_unsafe_index"), _index),
    **{f"reflection_pad{rank}d": partial(_pad, _reflected) for rank in (1, 2, 3)},
    **{f"replication_pad{rank}d": partial(_pad, lambda place, _: place) for rank in (1, 2, 3)},
    "pad": partial(_pad, _wrapped),  # only the circular kind is recorded whole
    "embedding": _embedding,
    "index_select": _index_select,
    "gather": _gather,
    "roll": _roll,
    "flip": _flip,
    "repeat": _repeat,
    "tril": partial(_triangle, "le"),
    "triu": partial(_triangle, "ge"),
}
