"""Pooling and padding, whose images are channels-last."""

from collections.abc import Sequence
from typing import Any

import torch

from bitlathe.graph.lowering import reductions
from bitlathe.graph.lowering.indexing import clamped, picked
from bitlathe.graph.lowering.rule import (
    Rule,
    copied,
    lie_alike,
    operand,
    other_results,
    pointwise_loop,
    positions,
    require,
    result_of,
)
from bitlathe.graph.nodes import Call, Node, Pool
from bitlathe.graph.views import View
from bitlathe.kernels.expressions import apply, constant, load, where


def channels_last(x: View, nodes: list[Node]) -> View:
    """`x` itself if it lies that way, or else a copy."""
    dense = new_image(x)
    return x if lie_alike(x, dense) else copied(x, dense, nodes)


def new_image(like: View) -> View:
    batch, channels, *space = like.shape
    last = len(like.shape) - 1
    return View.new(like.dtype, (batch, *space, channels)).arranged([0, last, *range(1, last)])


def _pool(call: Call, x: View, sizes: Sequence[Sequence[int]], *kind: bool) -> list[Node]:
    require(len(x.shape) == 4 and x.dtype.is_floating_point, "its kernel is for batches of floats")
    taps, stride, padding = ((*pair, *pair)[:2] for pair in sizes)
    out, nodes = result_of(call), list[Node]()
    x, image = channels_last(x, nodes), new_image(out)
    if lie_alike(out, image):
        return [*nodes, Pool(out, x, taps, stride or taps, padding, *kind)]
    nodes.append(Pool(image, x, taps, stride or taps, padding, *kind))
    return [*nodes, pointwise_loop(out, load(image))]


def _max_pool(call: Call, x: View, *settings: Any) -> list[Node]:
    *sizes, dilation, _ = settings
    require(set(dilation) == {1}, "its window is dilated")
    return [*_pool(call, x, sizes, False, False), other_results(call)]


def _average_pool(call: Call, x: View, *settings: Any) -> list[Node]:
    *sizes, _, counts_padding, divisor = settings
    require(divisor is None, "it has a divisor of its own")
    return _pool(call, x, sizes, True, counts_padding)


def _mean(call: Call, x: View, *settings: Any) -> list[Node]:
    """Over a channels-last image it is a pooling, whose lanes are channels."""
    out, axes = result_of(call), call.arguments().get("dim") or ()
    is_image = len(x.shape) == 4 and x.strides[1] == 1 and lie_alike(x, new_image(x))
    is_dense = out.dtype == x.dtype and lie_alike(out, View.new(out.dtype, out.shape))
    if not (is_image and is_dense and x.elements != 0 and {n % 4 for n in axes} == {2, 3}):
        return reductions.RULES["mean"](call, x, *settings)
    pixel = out if len(out.shape) == 4 else out.inserted(2, 1).inserted(3, 1)
    return [Pool(pixel, x, x.shape[2:], (1, 1), (0, 0), True, False)]


def _pad(call: Call, x: View, edges: Sequence[Any], value: Any) -> list[Node]:
    """Each axis's two borders, then what is left within them."""
    if not all(type(edge) is int and edge >= 0 for edge in edges):
        return _pad_by_any(result_of(call), x, edges, value)
    within, parts = result_of(call), list[tuple[View, Any]]()
    for number, (before, after) in enumerate(zip(edges[::2], edges[1::2], strict=True)):
        axis = len(x.shape) - 1 - number
        parts.append((within.narrowed(axis, 0, before), value))
        parts.append((within.narrowed(axis, before + x.shape[axis], after), value))
        within = within.narrowed(axis, before, x.shape[axis])
    return [
        pointwise_loop(out, operand(source, out.shape, out.dtype))
        for out, source in (*parts, (within, x))
        if out.elements != 0
    ]


def _pad_by_any(out: View, x: View, edges: Sequence[Any], value: Any) -> list[Node]:
    """For edges that crop, or that vary from call to call."""
    require(x.elements != 0, "it pads nothing")
    indices, is_inside = {}, constant(True, torch.bool)
    for number, before in enumerate(edges[::2]):
        axis = len(x.shape) - 1 - number
        place = positions(out.shape, axis, -before)
        indices[axis] = clamped(place, operand(x.shape[axis], out.shape, torch.int64) - 1)
        is_inside = apply("and", is_inside, apply("eq", place, indices[axis]))
    inside = picked(x, out.shape, indices)
    return [pointwise_loop(out, where(is_inside, inside, operand(value, out.shape, out.dtype)))]


def _adaptive_pool(call: Call, x: View, _: Sequence[Any]) -> list[Node]:
    require(x.elements != 0, "it averages nothing")
    return _pool(call, x, ((1,), (1,), (0,)), True, False, True)


RULES: dict[str, Rule] = {
    "max_pool2d_with_indices": _max_pool,
    "avg_pool2d": _average_pool,
    "_adaptive_avg_pool2d": _adaptive_pool,
    "mean": _mean,
    "constant_pad_nd": _pad,
}
