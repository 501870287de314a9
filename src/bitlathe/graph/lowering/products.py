"""Products of float matrices, and of stacks of quantized ones."""

from dataclasses import replace
from typing import Any, cast

import torch

from bitlathe.formats.canonical import Header
from bitlathe.formats.panels import Panels
from bitlathe.graph.lowering import layers
from bitlathe.graph.lowering.pointwise import F32
from bitlathe.graph.lowering.rule import (
    Rule,
    dense,
    lie_alike,
    operand,
    pointwise_loop,
    require,
    result_of,
)
from bitlathe.graph.nodes import Call, Multiply, MultiplyGroups, Node
from bitlathe.graph.sizes import product
from bitlathe.graph.views import View
from bitlathe.jit.builder import COUNTER_BYTES
from bitlathe.jit.types import TYPE_OF
from bitlathe.kernels.cpu.linear import GeneratedLinear
from bitlathe.kernels.cpu.sources import PACKED, Strided
from bitlathe.kernels.expressions import Totals, constant, load
from bitlathe.kernels.problems.linear import ANY_ROWS, LinearProblem
from bitlathe.kernels.tables.fused import PLAIN_PRODUCT, PlainProduct
from bitlathe.kernels.tables.linear import LINEAR, settle_route
from bitlathe.ops._registry import header_of


def multiplied(out: View, a: View, b: View) -> Multiply:
    """`out = a @ b`, where each is a vector, a matrix or a batch of them, and `out` is dense."""
    require(
        a.dtype == b.dtype and a.dtype.is_floating_point, "its kernel is for floats of one type"
    )
    require(lie_alike(out, View.new(out.dtype, out.shape)), "its result is strided")
    a, b = (
        a.inserted(0, 1) if len(a.shape) == 1 else a,
        b.inserted(1, 1) if len(b.shape) == 1 else b,
    )
    a, b = (x.inserted(0, 1) if len(x.shape) == 2 else x for x in (a, b))
    choice, arithmetic = PLAIN_PRODUCT.choose(PlainProduct(a.dtype))
    rows, outputs = product(a.shape[:2]), b.shape[2]
    matrix = replace(out, shape=(rows, outputs), strides=(outputs, 1))
    epilogue, source = load(Totals()).to(out.dtype), Strided(TYPE_OF[b.dtype])
    return Multiply((matrix,), epilogue, a, b.arranged([0, 2, 1]), source, arithmetic, choice)


def _product(call: Call, a: View, b: View) -> list[Node]:
    return [multiplied(result_of(call), a, b)]


def _added_product(call: Call, c: View, a: View, b: View, beta: Any, alpha: Any) -> list[Node]:
    """The sum is a loop of its own here. It joins those that follow, and then the epilogue."""
    out = result_of(call)
    require(c.dtype == a.dtype, "its operands differ in type")
    sums = View.new(F32, out.shape)
    value = load(sums) if alpha == 1 else load(sums) * operand(alpha, out.shape, F32)
    if beta != 0:  # otherwise even a NaN in `c` is ignored
        term = operand(c, out.shape, F32)
        value += term if beta == 1 else term * operand(beta, out.shape, F32)
    return [multiplied(sums, a, b), pointwise_loop(out, value)]


def _by_stack(out: View, x: View, packed: View, header: Header, nodes: list[Node]) -> Multiply:
    """`x` is `[instances, rows, columns]`, and `out` the matrix of all their results."""
    require(x.dtype.is_floating_point, "its kernel is for floats")
    route = settle_route(header.scheme.matmul, header.format, "cpu")
    choice, kernel = LINEAR.choose(LinearProblem(header.format, route, x.dtype, "cpu", ANY_ROWS))
    require(isinstance(kernel, GeneratedLinear), "no generated kernel takes its type")
    require(packed.strides == (1,), "its weight is strided")
    layout = Panels(header.format, header.shape)
    shape = layout.matrices, layout.rows, layout.columns
    weights = replace(packed, shape=shape, strides=(layout.matrix_bytes, 0, 1))
    x, arithmetic = dense(x, x.dtype, nodes), cast(GeneratedLinear, kernel).arithmetic
    return Multiply((out,), load(Totals()).to(out.dtype), x, weights, PACKED, arithmetic, choice)


def _linear(call: Call, x: View, packed: View, bias: View | None, description: str) -> list[Node]:
    *stack, outputs, columns = (header := header_of(description)).shape
    if not stack:
        return layers.RULES["bitlathe::linear"](call, x, packed, bias, description)
    out, nodes = result_of(call), list[Node]()
    instances, rows = product(stack), product(x.shape[len(stack) : -1])
    strides = (product((rows, columns)), columns, 1)
    x = replace(dense(x, x.dtype, nodes), shape=(instances, rows, columns), strides=strides)
    sums = out if bias is None else View.new(F32, out.shape)
    matrix = replace(sums, shape=(product((instances, rows)), outputs), strides=(outputs, 1))
    nodes.append(_by_stack(matrix, x, packed, header, nodes))
    if bias is not None:
        for _ in out.shape[len(stack) : -1]:
            bias = bias.inserted(len(stack), 1)
        nodes.append(pointwise_loop(out, load(sums) + operand(bias, out.shape, F32)))
    return nodes


def _in_groups(product: Multiply, ends: View, nodes: list[Node]) -> list[Node]:
    """Rows after the last end give zeros."""
    require(ends.shape == product.weights.shape[:1], "it has not one end for each matrix")
    require(not ends.dtype.is_floating_point, "its ends are not integers")
    (out,), counters = product.out, View.new(torch.uint8, (ends.shape[0], COUNTER_BYTES))
    for zeroed in (out, counters):
        nodes.append(pointwise_loop(zeroed, constant(0, zeroed.dtype)))
        zeroed.buffer.is_mutated = True
    ends = dense(ends, torch.int64, nodes)
    return [*nodes, MultiplyGroups((out, counters), product, ends)]


def _grouped_linear(call: Call, x: View, packed: View, ends: View, description: str) -> list[Node]:
    header, nodes = header_of(description), list[Node]()
    require(len(header.shape) == 3 and x.shape[1:] == header.shape[2:], "its shapes differ")
    return _in_groups(
        _by_stack(result_of(call), x.inserted(0, 1), packed, header, nodes), ends, nodes
    )


def _grouped_product(call: Call, x: View, stack: View, ends: View | None, *more: Any) -> list[Node]:
    require(
        len(x.shape) == 2 and len(stack.shape) == 3 and not any(more), "it is no layer of experts"
    )
    require(ends is not None and x.shape[1] == stack.shape[1], "its shapes differ")
    return _in_groups(multiplied(result_of(call), x, stack), cast(View, ends), [])


RULES: dict[str, Rule] = {
    "mm": _product,
    "bmm": _product,
    "mv": _product,
    "dot": _product,
    "addmm": _added_product,
    "baddbmm": _added_product,
    "addmv": _added_product,
    "_grouped_mm": _grouped_product,
    "transformers::grouped_mm_fallback": _grouped_product,
    "bitlathe::linear": _linear,
    "bitlathe::grouped_linear": _grouped_linear,
}
