"""The candidates for the steps of a compiled plan. Their reference is the model run eagerly."""

from dataclasses import dataclass
from functools import cache, partial
from typing import Protocol

from bitlathe.dispatch import Candidate, Table
from bitlathe.formats.routes import Route
from bitlathe.formats.weights import WeightFormat
from bitlathe.jit.builder import Builder
from bitlathe.jit.compiler import Module
from bitlathe.jit.targets import TARGETS, Target
from bitlathe.kernels.cpu.conv.binding import Generator
from bitlathe.kernels.cpu.products import Arithmetic, Product, products_of
from bitlathe.kernels.problems.conv import ConvProblem
from bitlathe.kernels.requirements import ExactWith
from bitlathe.kernels.tables import conv


class Kernel(Protocol):
    """A hashable description of one function. Equal ones share their code."""

    def generate(self, v: Builder) -> None: ...


@cache
def address_of(target: Target, kernel: Kernel) -> int:
    return Module.generate(target, {"step": kernel.generate}).load()["step"]


def _on_every_target(op: str) -> Table[Kernel, int]:
    return Table(
        op,
        [
            Candidate(f"{op}.fused.{name}", partial(address_of, target), target=target)
            for name, target in TARGETS.items()
        ],
    )


LOOP, ATTENTION, POOLING = map(_on_every_target, ("loop", "attention", "pooling"))


@dataclass(frozen=True)
class ProductProblem:
    weights: WeightFormat
    route: Route

    def __str__(self) -> str:
        return f"{self.weights}, route {self.route.name}"


def _arithmetic(product: Product, problem: ProductProblem) -> Arithmetic:
    return Arithmetic(problem.weights, problem.route, product)


# The arithmetic is settled first, since passes need it; the code waits for the epilogue.
PRODUCT: Table[ProductProblem, Arithmetic] = Table(
    "linear",
    [
        Candidate(f"linear.{p.name}.fused.{name}", partial(_arithmetic, p), [ExactWith(p)], target)
        for name, target in TARGETS.items()
        for p in products_of(target)
    ],
)

CONV: Table[ConvProblem, Generator] = Table("conv", list(conv.generators()))
