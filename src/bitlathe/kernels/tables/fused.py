"""The candidates for the steps of a compiled plan. Their reference is the model run eagerly."""

from dataclasses import dataclass
from functools import partial

import torch

from bitlathe.dispatch import Candidate, Table
from bitlathe.formats.names import dtype_name
from bitlathe.jit.targets import TARGETS
from bitlathe.jit.types import F32, TYPE_OF
from bitlathe.kernels.cpu.conv.binding import Generator
from bitlathe.kernels.cpu.products import Arithmetic, Product, products_of
from bitlathe.kernels.cpu.sources import plain_arithmetic
from bitlathe.kernels.problems.conv import ConvProblem
from bitlathe.kernels.steps import Code, Kernel
from bitlathe.kernels.tables import conv


def _on_every_target(op: str) -> Table[Kernel, Code]:
    return Table(
        op,
        [
            Candidate(f"{op}.fused.{name}", partial(Code, name), target=target)
            for name, target in TARGETS.items()
        ],
    )


LOOP, POOLING, REDUCTION = map(_on_every_target, ("loop", "pooling", "reduction"))

CONV: Table[ConvProblem, Generator] = Table("conv", list(conv.generators()))
FLOAT_CONV: Table[ConvProblem, Generator] = Table("conv", list(conv.float_generators()))


@dataclass(frozen=True)
class PlainProduct:
    """Of two matrices of floats."""

    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)} x {dtype_name(self.dtype)}"


@dataclass(frozen=True)
class _RoundsNothing:
    product: Product

    def objection(self, problem: PlainProduct, /) -> str | None:
        is_exact = self.product.activation in (F32, TYPE_OF[problem.dtype])
        return None if is_exact else f"{self.product.name} would round the operands"


def _arithmetic(product: Product, _: PlainProduct) -> Arithmetic:
    return plain_arithmetic(product)


PLAIN_PRODUCT: Table[PlainProduct, Arithmetic] = Table(
    "matmul",
    [
        Candidate(f"matmul.{p.name}.{name}", partial(_arithmetic, p), [_RoundsNothing(p)], target)
        for name, target in TARGETS.items()
        for p in products_of(target)
        if p.sum == F32
    ],
)
