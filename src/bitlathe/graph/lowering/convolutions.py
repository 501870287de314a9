"""Convolutions of any rank, plain or transposed, with a quantized filter or a float one."""

from dataclasses import replace
from typing import Any

import torch

from bitlathe.compat.torch import tree_leaves
from bitlathe.formats.filters import filter_axes
from bitlathe.formats.panels import PANEL, Panels, extra_offset
from bitlathe.formats.routes import ROUTES
from bitlathe.graph.lowering.images import channels_last, new_image
from bitlathe.graph.lowering.layers import decoded, dense_bias, weight_of
from bitlathe.graph.lowering.pointwise import F32
from bitlathe.graph.lowering.rule import (
    Rule,
    copied,
    dense,
    lie_alike,
    operand,
    pointwise_loop,
    require,
    result_of,
)
from bitlathe.graph.nodes import Call, Convolve, Node, Weight
from bitlathe.graph.sizes import product, rounded_up
from bitlathe.graph.views import View
from bitlathe.kernels.cpu.conv.narrow import is_narrow
from bitlathe.kernels.cpu.products import FLOATS
from bitlathe.kernels.cpu.sources import plain_arithmetic
from bitlathe.kernels.expressions import Totals, constant, load
from bitlathe.kernels.problems.conv import ConvProblem
from bitlathe.kernels.problems.geometry import Geometry
from bitlathe.kernels.tables.conv import settle_conv_route
from bitlathe.ops._conv_settings import Settings
from bitlathe.ops._convolution import _settings

_ANY_SIZE = 1024  # stands for a size that varies, in choices that do not depend on it


def _quantized(
    call: Call, x: View, packed: View, bias: View | None, description: str, *arguments: Any
) -> list[Node]:
    weight, settings = weight_of(packed, description), _checked(x, arguments)
    header, name = weight.header, weight.header.scheme.matmul
    geometry = _geometry(x, header.shape, settings)
    if is_narrow(geometry) and header.format.is_refined:  # as eagerly, it is decoded on each call
        nodes: list[Node] = []
        matrix = decoded(weight, View.new(F32, header.shape), nodes)
        return nodes + _with_float_matrix(call, x, matrix, bias, settings)
    route = settle_conv_route(name, header.format, "cpu", geometry)
    problem = ConvProblem(geometry, header.format, route, name == "auto", x.dtype, "cpu", True)
    x_range = _input_range(weight) if problem.takes_codes else None
    return _convolution(call, x, packed, bias, settings, problem, x_range)


def _float(call: Call, x: View, filter: View, bias: View | None, *arguments: Any) -> list[Node]:
    """The filter is read as the matrix of `formats/filters.py`, from a copy unless it lies so."""
    require(
        all(each.dtype == x.dtype for each in (filter, bias or x)), "its operands differ in type"
    )
    require(len(x.shape) == len(filter.shape) <= 5, "it has no batch, or too many axes")
    require(all(isinstance(size, int) for size in filter.shape), "its filter's size varies")
    settings, rank = _checked(x, (filter.shape[2:], *arguments)), len(filter.shape)
    by_groups = filter.split(0, filter.shape[0] // settings.groups)
    ordered = by_groups.arranged([0, *(1 + n for n in filter_axes(rank, settings.transposed))])
    nodes: list[Node] = []
    ordered = dense(ordered, x.dtype, nodes)
    outputs, columns = product(ordered.shape[:2]), product(ordered.shape[2:])
    matrix = replace(ordered, shape=(outputs, columns), strides=(columns, 1))
    return nodes + _with_float_matrix(call, x, matrix, bias, settings)


def _with_float_matrix(
    call: Call, x: View, matrix: View, bias: View | None, settings: Settings
) -> list[Node]:
    geometry, nodes = _geometry(x, matrix.shape, settings), list[Node]()
    if is_narrow(geometry):
        matrix = _in_panels(matrix, nodes)
    format, route = plain_arithmetic(FLOATS).weights, ROUTES["dequantize"]
    problem = ConvProblem(geometry, format, route, False, x.dtype, "cpu", True)
    problem = replace(problem, filter_dtype=matrix.dtype)
    return nodes + _convolution(call, x, matrix, bias, settings, problem, None)


def _in_panels(matrix: View, nodes: list[Node]) -> View:
    """As the narrow kernel reads a plain filter: float32 `[panel][column][output]`."""
    outputs, columns = matrix.shape
    padded = View.new(F32, (rounded_up(outputs, PANEL), columns))
    copied(matrix, padded.narrowed(0, 0, outputs), nodes)
    if spare := padded.shape[0] - outputs:
        nodes.append(pointwise_loop(padded.narrowed(0, outputs, spare), constant(0.0, F32)))
    panels = padded.split(0, PANEL).arranged([0, 2, 1])
    return copied(panels, View.new(F32, panels.shape), nodes)


def _checked(x: View, arguments: tuple[Any, ...]) -> Settings:
    require(x.dtype.is_floating_point, "its kernel is for floats")
    numbers = x.shape[1], *tree_leaves(arguments)
    require(all(isinstance(n, int) for n in numbers), "its channels or settings vary")
    return _settings(*arguments)


def _geometry(x: View, matrix: tuple[int, ...], settings: Settings) -> Geometry:
    shape = [size if isinstance(size, int) else _ANY_SIZE for size in x.shape]
    outputs, columns = matrix
    return settings.geometry(shape, columns // product(settings.taps), outputs // settings.groups)


def _convolution(
    call: Call,
    x: View,
    weight: View,
    bias: View | None,
    settings: Settings,
    problem: ConvProblem,
    x_range: View | None,
) -> list[Node]:
    out, nodes = result_of(call), list[Node]()
    if not lie_alike(x, new_image(x)) and lie_alike(x, View.new(x.dtype, x.shape)):
        problem = replace(problem, channels_last=False, hybrid=True)
    else:
        x = channels_last(x, nodes)
    image, channels = out if lie_alike(out, new_image(out)) else new_image(out), out.shape[1]
    shape = product((out.shape[0], *out.shape[2:])), channels
    pixels, totals = replace(image, shape=shape, strides=(channels, 1)), load(Totals())
    if (bias := dense_bias(bias, x.dtype, nodes)) is not None:
        totals += operand(bias, shape, F32)
    nodes.append(Convolve((pixels,), totals.to(out.dtype), x, weight, x_range, problem, settings))
    if image is not out:  # the model relies on torch's strides
        copied(image, out, nodes)
    return nodes


def _input_range(weight: Weight) -> View:
    layout, packed = Panels(weight.header.format, weight.header.shape), weight.packed
    start = packed.offset + layout.extras_start + extra_offset(layout.extras, "input_range")
    return View(packed.buffer, torch.float32, (2,), (1,), start // F32.itemsize)


RULES: dict[str, Rule] = {"bitlathe::convolution": _quantized, "convolution": _float}
