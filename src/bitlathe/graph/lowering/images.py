"""Convolutions and pooling, whose images are channels-last."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from bitlathe.formats.canonical import Header
from bitlathe.formats.panels import Panels
from bitlathe.graph.lowering.layers import copied, dense_bias, weight_of
from bitlathe.graph.lowering.pointwise import F32
from bitlathe.graph.lowering.rule import (
    Rule,
    operand,
    other_results,
    pointwise_loop,
    require,
    result_of,
)
from bitlathe.graph.nodes import (
    Call,
    Convolve,
    Node,
    Pool,
    Weight,
)
from bitlathe.graph.sizes import product
from bitlathe.graph.views import View
from bitlathe.kernels.cpu.conv.winograd import Winograd
from bitlathe.kernels.expressions import Totals, apply, load
from bitlathe.kernels.problems.conv import ConvProblem
from bitlathe.kernels.tables.conv import settle_conv_route
from bitlathe.kernels.tables.fused import CONV
from bitlathe.ops._conv_settings import Settings
from bitlathe.ops._convolution import _settings

_CHANNELS_LAST, _CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def channels_last(x: View, nodes: list[Node]) -> View:
    """`x` itself if it lies that way, or else a copy."""
    dense = _new_image(x)
    return x if _lie_alike(x, dense) else copied(x, dense, nodes)


def _new_image(like: View) -> View:
    return View.new(like.dtype, like.arranged(_CHANNELS_LAST).shape).arranged(_CHANNELS_FIRST)


def _lie_alike(a: View, b: View) -> bool:
    return all(
        size == 1 or p == q for size, p, q in zip(a.shape, a.strides, b.strides, strict=True)
    )


def _convolution(
    call: Call, x: View, packed: View, bias: View | None, description: str, *settings: Any
) -> list[Node]:
    weight, out, nodes = weight_of(packed, description), result_of(call), list[Node]()
    require(len(x.shape) == 4 and _lie_alike(out, _new_image(out)), "it is not channels-last")
    require(x.dtype.is_floating_point, "its kernel is for floats")
    sizes = (*x.shape, *tree_leaves(settings))
    require(all(isinstance(size, int) for size in sizes), "its sizes vary from call to call")
    problem = _problem(x, weight.header, _settings(*settings))
    x, bias = channels_last(x, nodes), dense_bias(bias, x.dtype, nodes)
    if _may_saturate_first(problem):
        x, problem = _saturated(x, weight, nodes), _unfixed(problem)
    choice, generator = CONV.choose(problem)
    require(getattr(generator, "weights", True), "its filter is decoded for each call")
    channels, epilogue = out.shape[1], load(Totals()).to(out.dtype)
    matrix = replace(out, shape=(out.elements // channels, channels), strides=(channels, 1))
    layer = Convolve((matrix,), epilogue, x, weight, bias, problem.geometry, generator, choice)
    return [*nodes, layer]


def _problem(x: View, header: Header, settings: Settings) -> ConvProblem:
    (outputs, columns), name = header.shape, header.scheme.matmul
    inputs = columns // product(settings.taps)
    geometry = settings.geometry(torch.Size(x.shape), inputs, outputs // settings.groups)
    route = settle_conv_route(name, header.format, "cpu", geometry)
    return ConvProblem(geometry, header.format, route, name == "auto", x.dtype, "cpu", True)


def _unfixed(problem: ConvProblem) -> ConvProblem:
    return replace(problem, weights=replace(problem.weights, static=False))


def _may_saturate_first(problem: ConvProblem) -> bool:
    """At 16 bits, all that a static scale does is saturate. If the layer before does that in its
    epilogue, Winograd's kernel can serve, though it scales each tile by itself."""
    is_fine = problem.weights.static and problem.route.name == "int16"
    return is_fine and isinstance(CONV.choose(_unfixed(problem))[1], Winograd)


def _saturated(x: View, weight: Weight, nodes: list[Node]) -> View:
    start = Panels(weight.header.format, weight.header.shape).extras_start + weight.packed.offset
    low, high = (load(View(weight.packed.buffer, F32, (), (), start // 4 + n)) for n in (0, 1))
    peak, clamped = View.new(F32, ()), _new_image(x)
    limit = operand(peak, x.shape, F32)
    nodes += [
        pointwise_loop(peak, apply("maximum", apply("abs", low), apply("abs", high))),
        pointwise_loop(clamped, apply("minimum", apply("maximum", load(x).to(F32), -limit), limit)),
    ]
    return clamped


def _pool(call: Call, x: View, sizes: Sequence[Sequence[int]], *kind: bool) -> list[Node]:
    require(len(x.shape) == 4 and x.dtype.is_floating_point, "its kernel is for batches of floats")
    taps, stride, padding = ((*pair, *pair)[:2] for pair in sizes)
    out, nodes = result_of(call), list[Node]()
    x, image = channels_last(x, nodes), _new_image(out)
    if _lie_alike(out, image):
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


RULES: dict[str, Rule] = {
    "bitlathe::convolution": _convolution,
    "max_pool2d_with_indices": _max_pool,
    "avg_pool2d": _average_pool,
}
