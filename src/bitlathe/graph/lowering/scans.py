"""Running sums, sorting, and choosing the greatest elements."""

from functools import partial
from typing import Any

import torch

from bitlathe.graph.lowering.indexing import picked
from bitlathe.graph.lowering.rule import (
    Rule,
    computed,
    copied,
    invoke,
    pointwise_loop,
    require,
    result_of,
)
from bitlathe.graph.nodes import Call, Node
from bitlathe.graph.sizes import THREADS, Size, at_most, product
from bitlathe.graph.views import View
from bitlathe.kernels.cpu.fused.scans import Ranking, RunningSum
from bitlathe.kernels.expressions import apply, load

_LONGEST_RANKED = 1 << 12  # torch sorts a longer row sooner


def _new_rows(like: View, axis: int, dtype: torch.dtype) -> View:
    """A buffer of that shape, in which `axis` is innermost."""
    order = [*(n for n in range(len(like.shape)) if n != axis), axis]
    rows = View.new(dtype, like.arranged(order).shape)
    return rows.arranged([order.index(n) for n in range(len(order))])


def _counts(x: View, axis: int) -> dict[str, Size]:
    return {"rows": product(x.narrowed(axis, 0, 1).shape), "length": x.shape[axis]}


def _cumsum(call: Call, x: View, axis: int, *_: Any) -> list[Node]:
    out, nodes = result_of(call), list[Node]()
    require(x.shape and out.dtype != torch.bool, "it has no axis, or sums booleans")
    axis %= len(x.shape)
    rows, sums = copied(x, _new_rows(x, axis, out.dtype), nodes), _new_rows(x, axis, out.dtype)
    nodes.append(
        invoke(RunningSum(out.dtype), (sums,), x.elements, x=rows, out=sums, **_counts(x, axis))
    )
    return [*nodes, pointwise_loop(out, load(sums))]


def _ranked(x: View, axis: int, descending: bool, values: View | None, places: View) -> list[Node]:
    """The results may lack the axis, if they keep one element of it."""
    require(x.shape and x.dtype != torch.bool, "it has no axis, or sorts booleans")
    axis, nodes = axis % len(x.shape), list[Node]()
    require(at_most(x.shape[axis], _LONGEST_RANKED) is not False, "its rows are too long")
    if len(places.shape) < len(x.shape):
        values, places = values and values.inserted(axis, 1), places.inserted(axis, 1)
    rows, order = (
        copied(x, _new_rows(x, axis, x.dtype), nodes),
        _new_rows(places, axis, torch.int64),
    )
    scratch = View.new(torch.int64, (THREADS, 2, x.shape[axis]))
    slots = {"x": rows, "out": order, "kept": places.shape[axis], "scratch": scratch}
    kernel = Ranking(x.dtype, descending)
    nodes.append(invoke(kernel, (order, scratch), 8 * x.elements, **slots, **_counts(x, axis)))
    nodes.append(pointwise_loop(places, load(order)))
    if values is not None:
        nodes.append(pointwise_loop(values, picked(rows, values.shape, {axis: load(order)})))
    return nodes


def _sort(call: Call, x: View, *settings: Any) -> list[Node]:
    axis, descending = settings[-2:]
    return _ranked(x, axis, descending, result_of(call), result_of(call, 1))


def _topk(call: Call, x: View, _: Size, axis: int, largest: bool, __: bool) -> list[Node]:
    return _ranked(x, axis, largest, result_of(call), result_of(call, 1))


def _place_of_extreme(descending: bool, call: Call, x: View, axis: Any, _: bool) -> list[Node]:
    require(axis is not None, "it flattens its input")
    nodes: list[Node] = []
    if not descending:  # NaN counts as the least here, so it must still come first
        reversed_x = apply(
            "neg" if x.dtype.is_floating_point else "not", load(x).to(computed(x.dtype))
        )
        x = View.new(x.dtype, x.shape)
        nodes.append(pointwise_loop(x, reversed_x))
    return [*nodes, *_ranked(x, axis, True, None, result_of(call))]


RULES: dict[str, Rule] = {
    "cumsum": _cumsum,
    "sort": _sort,
    "topk": _topk,
    "argmax": partial(_place_of_extreme, True),
    "argmin": partial(_place_of_extreme, False),
}
