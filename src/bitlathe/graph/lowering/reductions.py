"""Operators that reduce rows: sums, norms and softmax."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from bitlathe.graph.lowering.pointwise import F32, rsqrt
from bitlathe.graph.lowering.rule import (
    Rule,
    operand,
    other_results,
    positions,
    require,
    require_usual_types,
    result_of,
)
from bitlathe.graph.nodes import Call, Loop, Node, views_in
from bitlathe.graph.sizes import at_most, product
from bitlathe.graph.views import View
from bitlathe.kernels.expressions import (
    Expression,
    apply,
    load,
    safe_softmax,
    softmax,
)

_MOST_BINS = 1024


class Rows:
    """A tensor whose `axes` make up a row, read as `dtype`."""

    def __init__(self, x: View, axes: Sequence[int] | int | None, dtype: torch.dtype = F32) -> None:
        require(x.dtype.is_floating_point or dtype != F32, "its kernel is for floats")
        require(x.shape and x.elements != 0, "there are no rows")
        listed = [axes] if isinstance(axes, int) else axes or range(len(x.shape))
        self.shape, self.axes = x.shape, sorted(axis % len(x.shape) for axis in listed)
        self.x = load(x).to(dtype)
        self.length = product(x.shape[axis] for axis in self.axes)

    def operand(self, value: Any) -> Any:
        return operand(value, self.shape, F32)

    def mean(self, values: Expression, correction: float = 0) -> Expression:
        count = self.operand(View.counting(self.length, (), ()))
        return apply("sum", values) / (apply("relu", count - correction) if correction else count)

    def variance(self, correction: float = 0) -> Expression:
        centred = self.x - self.mean(self.x)
        return self.mean(centred * centred, correction)

    def loop(self, out: View, value: Expression) -> Loop:
        """`out` has the tensor's shape, or one element for each row."""
        if len(out.shape) < len(self.shape):
            for axis in self.axes:
                out = out.inserted(axis, 1)
        outer = [axis for axis in range(len(self.shape)) if axis not in self.axes]
        inner = [axis for axis in self.axes if self.shape[axis] != 1] or self.axes[:1]
        loop = Loop(out.expanded(self.shape), value.to(out.dtype))
        loop = loop.reframed(lambda view: view.arranged(outer + inner))
        for _ in inner[1:]:
            merges = all(view.can_merge(len(outer)) for view in views_in(loop))
            require(merges, "its rows are scattered")
            loop = loop.reframed(lambda view: view.merged(len(outer)))
        return loop.squeezed()


def _reduce(formula: Callable[[Rows], Expression], call: Call, x: View, *_: Any) -> list[Node]:
    out, axes = result_of(call), call.args[1] if len(call.args) > 1 else call.kwargs.get("dim")
    require(out.dtype.itemsize >= x.dtype.itemsize, "it rounds its input first")
    rows = Rows(x, axes)
    return [rows.loop(out, formula(rows))]


def _sum(call: Call, x: View, *arguments: Any) -> list[Node]:
    out = result_of(call)
    if out.dtype.is_floating_point:
        return _reduce(lambda rows: apply("sum", rows.x), call, x)
    require(not x.dtype.is_floating_point and out.dtype != torch.bool, "it rounds its input first")
    rows = Rows(x, call.arguments().get("dim"), torch.int64)
    return [rows.loop(out, apply("sum", rows.x))]


def _quantifier(wants_all: bool, call: Call, x: View, *_: Any) -> list[Node]:
    axes = call.arguments().get("dim")
    require(axes != (), "it reduces nothing")
    rows, truth = Rows(x, axes, torch.bool), load(x).to(torch.bool)
    count = apply("sum", (apply("not", truth) if wants_all else truth).to(torch.int64))
    return [rows.loop(result_of(call), apply("eq" if wants_all else "ne", count, 0))]


def _histogram(call: Call, x: View, bins: int, low: float, high: float) -> list[Node]:
    """Each bin is a row, which counts the elements that fall in it. Models count experts so."""
    require(
        low < high and at_most(bins, _MOST_BINS), "its range follows the data, or it has many bins"
    )
    rows = Rows(x.inserted(0, bins), range(1, 1 + len(x.shape)) or None)
    require(x.shape and x.dtype == F32, "its kernel is for rows of float32")
    place = apply("minimum", apply("floor", (rows.x - low) * bins / (high - low)), bins - 1)
    is_within = apply("and", apply("ge", rows.x, low), apply("le", rows.x, high))
    counts = apply("and", is_within, apply("eq", place, positions(rows.shape, 0).to(F32)))
    return [rows.loop(result_of(call), apply("sum", counts.to(F32)))]


def _variance(call: Call, x: View, *arguments: Any) -> list[Node]:
    require(call.op is torch.ops.aten.var.correction, "no kernel is generated for this form")
    axes, correction, _ = arguments
    rows = Rows(x, axes)
    return [rows.loop(result_of(call), rows.variance(1 if correction is None else correction))]


def _vector_norm(call: Call, x: View, order: float, axes: Any, *_: Any) -> list[Node]:
    require(order == 2, "only the Euclidean norm has a kernel")
    rows = Rows(x, axes)
    return [rows.loop(result_of(call), apply("sqrt", apply("sum", rows.x * rows.x)))]


def _log_softmax(x: Expression) -> Expression:
    shifted = x - apply("max", x)
    return shifted - apply("log", apply("sum", apply("exp", shifted)))


def _layer_norm(
    call: Call, x: View, row: Sequence[int], weight: Any, bias: Any, epsilon: float
) -> list[Node]:
    require_usual_types(x, weight, bias)
    rows = Rows(x, range(-len(row), 0))
    value = (rows.x - rows.mean(rows.x)) * rsqrt(rows.variance() + epsilon)
    value = value if weight is None else value * rows.operand(weight)
    value = value if bias is None else value + rows.operand(bias)
    return [rows.loop(result_of(call), value), other_results(call)]


_FORMULAS: dict[str, Callable[[Rows], Expression]] = {
    "mean": lambda rows: rows.mean(rows.x),
    "amax": lambda rows: apply("max", rows.x),
    "amin": lambda rows: -apply("max", -rows.x),
    "_softmax": lambda rows: softmax(rows.x),
    "_safe_softmax": lambda rows: safe_softmax(rows.x),
    "_log_softmax": lambda rows: _log_softmax(rows.x),
}
RULES: dict[str, Rule] = {
    **{name: partial(_reduce, formula) for name, formula in _FORMULAS.items()},
    "sum": _sum,
    "any": partial(_quantifier, False),
    "all": partial(_quantifier, True),
    "histc": _histogram,
    "var": _variance,
    "linalg_vector_norm": _vector_norm,
    "native_layer_norm": _layer_norm,
}
