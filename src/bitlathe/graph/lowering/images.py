"""Convolutions, pooling and padding, whose images are channels-last."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from bitlathe.compat.torch import tree_leaves
from bitlathe.formats.canonical import Header
from bitlathe.formats.panels import Panels, extra_offset
from bitlathe.graph.lowering import reductions
from bitlathe.graph.lowering.layers import dense_bias, weight_of
from bitlathe.graph.lowering.pointwise import F32
from bitlathe.graph.lowering.rule import (
    Rule,
    copied,
    lie_alike,
    operand,
    other_results,
    pointwise_loop,
    require,
    result_of,
)
from bitlathe.graph.nodes import Call, Convolve, Node, Pool, Weight
from bitlathe.graph.sizes import product
from bitlathe.graph.views import View
from bitlathe.kernels.cpu.conv.narrow import is_narrow
from bitlathe.kernels.expressions import Totals, load
from bitlathe.kernels.problems.conv import ConvProblem
from bitlathe.kernels.tables.conv import settle_conv_route
from bitlathe.ops._conv_settings import Settings
from bitlathe.ops._convolution import _settings


def channels_last(x: View, nodes: list[Node]) -> View:
    """`x` itself if it lies that way, or else a copy."""
    dense = _new_image(x)
    return x if lie_alike(x, dense) else copied(x, dense, nodes)


def _new_image(like: View) -> View:
    batch, channels, *space = like.shape
    last = len(like.shape) - 1
    return View.new(like.dtype, (batch, *space, channels)).arranged([0, last, *range(1, last)])


def _convolution(
    call: Call, x: View, packed: View, bias: View | None, description: str, *settings: Any
) -> list[Node]:
    weight, out, nodes = weight_of(packed, description), result_of(call), list[Node]()
    require(lie_alike(out, _new_image(out)), "it is not channels-last")
    require(x.dtype.is_floating_point, "its kernel is for floats")
    sizes = (*x.shape[1:], *tree_leaves(settings))
    require(all(isinstance(size, int) for size in sizes), "its sizes vary from call to call")
    is_planar = not lie_alike(x, _new_image(x)) and lie_alike(x, View.new(x.dtype, x.shape))
    problem = _problem(x, weight.header, _settings(*settings), is_planar)
    is_decoded = is_narrow(problem.geometry) and problem.weights.is_refined
    require(not is_decoded, "its filter is decoded for each call")
    x, channels = x if is_planar else channels_last(x, nodes), out.shape[1]
    shape = product((out.shape[0], *out.shape[2:])), channels
    matrix, totals = replace(out, shape=shape, strides=(channels, 1)), load(Totals())
    if (bias := dense_bias(bias, x.dtype, nodes)) is not None:
        totals += operand(bias, shape, F32)
    x_range = _input_range(weight) if problem.takes_codes else None
    return [*nodes, Convolve((matrix,), totals.to(out.dtype), x, weight, x_range, problem)]


def _problem(x: View, header: Header, settings: Settings, is_planar: bool) -> ConvProblem:
    (outputs, columns), name, (batch, *sample) = header.shape, header.scheme.matmul, x.shape
    inputs, shape = columns // product(settings.taps), (batch if type(batch) is int else 1, *sample)
    geometry = settings.geometry(shape, inputs, outputs // settings.groups)
    route = settle_conv_route(name, header.format, "cpu", geometry)
    problem = ConvProblem(geometry, header.format, route, name == "auto", x.dtype, "cpu", True)
    return replace(problem, channels_last=False, hybrid=True) if is_planar else problem


def _input_range(weight: Weight) -> View:
    layout, packed = Panels(weight.header.format, weight.header.shape), weight.packed
    start = packed.offset + layout.extras_start + extra_offset(layout.extras, "input_range")
    return View(packed.buffer, F32, (2,), (1,), start // F32.itemsize)


def _pool(call: Call, x: View, sizes: Sequence[Sequence[int]], *kind: bool) -> list[Node]:
    require(len(x.shape) == 4 and x.dtype.is_floating_point, "its kernel is for batches of floats")
    taps, stride, padding = ((*pair, *pair)[:2] for pair in sizes)
    out, nodes = result_of(call), list[Node]()
    x, image = channels_last(x, nodes), _new_image(out)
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
    is_image = len(x.shape) == 4 and x.strides[1] == 1 and lie_alike(x, _new_image(x))
    is_dense = out.dtype == x.dtype and lie_alike(out, View.new(out.dtype, out.shape))
    if not (is_image and is_dense and x.elements != 0 and {n % 4 for n in axes} == {2, 3}):
        return reductions.RULES["mean"](call, x, *settings)
    pixel = out if len(out.shape) == 4 else out.inserted(2, 1).inserted(3, 1)
    return [Pool(pixel, x, x.shape[2:], (1, 1), (0, 0), True, False)]


def _pad(call: Call, x: View, edges: Sequence[Any], value: Any) -> list[Node]:
    """Each axis's two borders, then what is left within them."""
    require(all(type(edge) is int and edge >= 0 for edge in edges), "it crops, or its edges vary")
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


RULES: dict[str, Rule] = {
    "bitlathe::convolution": _convolution,
    "max_pool2d_with_indices": _max_pool,
    "avg_pool2d": _average_pool,
    "mean": _mean,
    "constant_pad_nd": _pad,
}
