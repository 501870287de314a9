"""Products of float matrices, and of stacks of quantized ones."""

from dataclasses import replace
from typing import Any

from bitlathe.graph.lowering.pointwise import F32
from bitlathe.graph.lowering.rule import (
    Rule,
    lie_alike,
    operand,
    pointwise_loop,
    require,
    result_of,
)
from bitlathe.graph.nodes import Call, Multiply, Node
from bitlathe.graph.sizes import product
from bitlathe.graph.views import View
from bitlathe.jit.types import TYPE_OF
from bitlathe.kernels.cpu.sources import Strided
from bitlathe.kernels.expressions import Totals, load
from bitlathe.kernels.tables.fused import PLAIN_PRODUCT, PlainProduct


def _multiplied(out: View, a: View, b: View) -> Multiply:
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
    return [_multiplied(result_of(call), a, b)]


def _added_product(call: Call, c: View, a: View, b: View, beta: Any, alpha: Any) -> list[Node]:
    """The sum is a loop of its own here. It joins those that follow, and then the epilogue."""
    out = result_of(call)
    require(c.dtype == a.dtype, "its operands differ in type")
    sums = View.new(F32, out.shape)
    value = load(sums) if alpha == 1 else load(sums) * operand(alpha, out.shape, F32)
    if beta != 0:  # otherwise even a NaN in `c` is ignored
        term = operand(c, out.shape, F32)
        value += term if beta == 1 else term * operand(beta, out.shape, F32)
    return [_multiplied(sums, a, b), pointwise_loop(out, value)]


RULES: dict[str, Rule] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _product),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _added_product),
}
