"""Antialiased interpolation, by which vision transformers fit their position table to a picture.

Each axis is multiplied by a dense matrix of filter weights, which suits only small inputs. The
other kinds of interpolation reach the plan as gathers.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from bitlathe.graph.lowering.pointwise import F32
from bitlathe.graph.lowering.products import multiplied
from bitlathe.graph.lowering.reductions import Rows
from bitlathe.graph.lowering.rule import (
    Rule,
    copied,
    dense,
    operand,
    pointwise_loop,
    positions,
    require,
    result_of,
)
from bitlathe.graph.nodes import Call, Node
from bitlathe.graph.sizes import Size, at_most, product
from bitlathe.graph.views import View
from bitlathe.kernels.expressions import Expression, apply, where

Filter = Callable[[Expression], Expression]  # from a distance to its weight

_LONGEST_SIDE = 128


def _triangle(distance: Expression) -> Expression:
    return apply("relu", apply("sub", 1.0, distance))


def _cubic(distance: Expression) -> Expression:
    """Keys's, with a = -0.5."""
    x = apply("minimum", distance, 2.0)
    near, far = (x * 1.5 - 2.5) * x * x + 1.0, ((x * -0.5 + 2.5) * x - 4.0) * x + 2.0
    return where(apply("lt", x, 1.0), near, far)


def _weights(filter: Filter, old: Size, new: Size, factor: float | None, nodes: list[Node]) -> View:
    """`[old, new]`. When it shrinks an axis, the filter widens to cover all inputs."""
    shape = new, old
    inputs, outputs = (1.0, factor) if factor else (old, new)
    step = operand(inputs, shape, F32) / operand(outputs, shape, F32)
    centre, place = (positions(shape, axis).to(F32) + 0.5 for axis in (0, 1))
    distance = apply("abs", place - centre * step) / apply("maximum", step, 1.0)
    raw, weights = View.new(F32, shape), View.new(F32, shape)
    rows = Rows(raw, 1)
    nodes += [
        pointwise_loop(raw, filter(distance)),
        rows.loop(weights, rows.x / apply("sum", rows.x)),
    ]
    return weights.arranged([1, 0])


def _resize(
    filter: Filter, call: Call, x: View, _: Any, corners: bool, *factors: Any
) -> list[Node]:
    require(x.dtype == torch.float32 and not corners, "its kernel is for float32, without corners")
    require(all(at_most(side, _LONGEST_SIDE) for side in x.shape[2:]), "its input may be large")
    out, nodes, planes = result_of(call), list[Node](), product(x.shape[:2])
    (height, width), (new_height, new_width) = x.shape[2:], out.shape[2:]
    down = _weights(filter, height, new_height, factors[0], nodes).arranged([1, 0])
    across = _weights(filter, width, new_width, factors[1], nodes)
    lines = replace(
        dense(x, F32, nodes), shape=(product((planes, height)), width), strides=(width, 1)
    )
    widened, resized = View.new(F32, (planes, height, new_width)), View.new(F32, out.shape)
    nodes += [
        multiplied(widened, lines, across),
        multiplied(resized, down.inserted(0, planes), widened),
    ]
    copied(resized, out, nodes)
    return nodes


RULES: dict[str, Rule] = {
    "_upsample_bilinear2d_aa": partial(_resize, _triangle),
    "_upsample_bicubic2d_aa": partial(_resize, _cubic),
}
