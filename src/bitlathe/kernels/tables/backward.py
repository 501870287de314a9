"""The candidates for a linear layer's backward pass."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from bitlathe.dispatch import Candidate, Table
from bitlathe.formats.catalog import number_named
from bitlathe.formats.panels import Panels
from bitlathe.formats.routes import BYTES_BY_RUN, INT16_BY_RUN, Route
from bitlathe.formats.weights import WeightFormat
from bitlathe.jit.targets import TARGETS, Target
from bitlathe.jit.types import BF16
from bitlathe.kernels.cpu import backward as generated
from bitlathe.kernels.cpu.products import Arithmetic, Product, products_of
from bitlathe.kernels.cpu.sources import plain_arithmetic
from bitlathe.kernels.problems.linear import (
    GradientProblem,
    LinearCall,
    LinearKernel,
    LookupProblem,
)
from bitlathe.kernels.requirements import F32_OR_HALF, ON_CPU
from bitlathe.kernels.tables.lookup import DEQUANTIZE

# What the weights are rounded to as they are staged, if gradients may be rounded.
_BYTES = WeightFormat(number_named("int8"), BYTES_BY_RUN.group, False, torch.float32)
_SMALLEST_VOCABULARY = 30_000


@dataclass(frozen=True)
class RoundsNoMore:
    """Than the user has allowed, or than the gradient's own type does."""

    product: Product

    def objection(self, problem: GradientProblem, /) -> str | None:
        if not self.product.sum.is_float:
            if problem.route is None:
                return "integer products need `round_gradients`"
            return self.product.objection(_BYTES, problem.route)
        if self.product.activation == BF16 and problem.dtype != torch.bfloat16:
            return f"{self.product.name} would round the gradient"
        return None


def rounding_route(outputs: int, columns: int) -> Route:
    """A classifier's gradient is one large number and thousands of small ones that cancel it.

    Bytes would drop the small ones, so what is shaped like a vocabulary's layer takes 16 bits.
    """
    return (
        INT16_BY_RUN if outputs >= _SMALLEST_VOCABULARY or outputs > 8 * columns else BYTES_BY_RUN
    )


def _build(target: Target, product: Product, problem: GradientProblem) -> LinearKernel:
    if product.sum.is_float or problem.route is None:
        return generated.build(target, plain_arithmetic(product), problem)
    return generated.build(target, Arithmetic(_BYTES, problem.route, product), problem)


def _generated() -> Iterator[Candidate[GradientProblem, LinearKernel]]:
    for name, target in TARGETS.items():
        for product in products_of(target):
            yield Candidate(
                f"linear_backward.{product.name}.{name}",
                partial(_build, target, product),
                [ON_CPU, F32_OR_HALF, RoundsNoMore(product)],
                target,
            )


def _reference(problem: GradientProblem) -> LinearKernel:
    """Decode the whole matrix, and leave the product to torch. It rounds nothing."""
    _, decode = DEQUANTIZE.choose(LookupProblem(problem.weights, problem.dtype, problem.device))

    def bind(layout: Panels) -> LinearCall:
        def call(dy: Tensor, buffer: Tensor, _: Tensor | None, dx: Tensor, rows: int) -> None:
            matrix = dy.new_empty(layout.shape)
            decode(layout, buffer, None, matrix)
            torch.mm(dy.view(rows, -1), matrix, out=dx.view(rows, -1))

        return call

    return bind


LINEAR_BACKWARD: Table[GradientProblem, LinearKernel] = Table(
    "linear_backward", [*_generated(), Candidate("linear_backward.reference", _reference)]
)
