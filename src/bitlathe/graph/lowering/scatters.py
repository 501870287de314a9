"""Operators that write at indices. Each copies its input, and then scatters into the copy."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import Any

import torch

from bitlathe.graph.lowering.indexing import I64, index_of
from bitlathe.graph.lowering.rule import (
    Rule,
    copied,
    invoke,
    lie_alike,
    operand,
    pointwise_loop,
    positions,
    require,
    result_of,
)
from bitlathe.graph.nodes import Call, Node
from bitlathe.graph.sizes import Size, product
from bitlathe.graph.views import View
from bitlathe.kernels.cpu.fused.scans import Scatter
from bitlathe.kernels.expressions import Expression


def _scattered(
    call: Call,
    x: View,
    shape: Sequence[Size],
    indices: Mapping[int, Expression],
    values: Any,
    accumulates: bool,
) -> list[Node]:
    """`indices` are over `shape`, for the first axes. Each gets a run of all the other axes."""
    out, nodes = result_of(call), list[Node]()
    require(lie_alike(out, View.new(out.dtype, out.shape)), "its result is strided")
    require(getattr(values, "dtype", out.dtype) == out.dtype, "its operands differ in type")
    require(not accumulates or out.dtype != torch.bool, "no kernel does arithmetic on booleans")
    copied(x, out, nodes).buffer.is_mutated = True
    offsets, runs = View.new(I64, shape), View.new(out.dtype, (*shape, *out.shape[len(indices) :]))
    require(runs.elements != 0, "it writes nothing")
    steps = (index * operand(out.strides[axis], shape, I64) for axis, index in indices.items())
    nodes.append(pointwise_loop(offsets, reduce(add, steps)))
    nodes.append(pointwise_loop(runs, operand(values, runs.shape, out.dtype)))
    slots = {"out": out, "offsets": offsets, "values": runs, "count": offsets.elements}
    kernel, length = Scatter(out.dtype, accumulates), product(out.shape[len(indices) :])
    return [*nodes, invoke(kernel, (out,), 0, **slots, length=length)]


def _index_put(
    call: Call, x: View, indices: Sequence[View | None], values: View, accumulates: bool
) -> list[Node]:
    given = [each for each in indices if each is not None]
    require(len(given) == len(indices), "it skips an axis")
    require(len({each.shape for each in given}) == 1, "its indices are broadcast")
    shape = given[0].shape
    places = {n: index_of(each, shape, x.shape[n], wraps=True) for n, each in enumerate(given)}
    return _scattered(call, x, shape, places, values, accumulates)


def _index_add(
    call: Call, x: View, axis: int, indices: View, values: View, alpha: Any
) -> list[Node]:
    is_usual = x.shape and axis % len(x.shape) == 0 and len(indices.shape) == 1 and alpha == 1
    require(is_usual, "only whole rows are added by a kernel")
    require(values.shape == (*indices.shape, *x.shape[1:]), "its shapes may differ")
    places = {0: index_of(indices, indices.shape, x.shape[0])}
    return _scattered(call, x, indices.shape, places, values, True)


def _scatter(
    accumulates: bool, call: Call, x: View, axis: int, indices: View, values: Any, *more: Any
) -> list[Node]:
    require(not more and len(x.shape) == len(indices.shape) > 0, "it reduces, or has no axis")
    shape, axis = indices.shape, axis % len(x.shape)
    places = {n: positions(shape, n) for n in range(len(shape))}
    places[axis] = index_of(indices, shape, x.shape[axis])
    values = replace(values, shape=shape) if isinstance(values, View) else values
    return _scattered(call, x, shape, places, values, accumulates)


RULES: dict[str, Rule] = {
    "index_put": _index_put,
    "index_add": _index_add,
    "scatter": partial(_scatter, False),
    "scatter_add": partial(_scatter, True),
}
