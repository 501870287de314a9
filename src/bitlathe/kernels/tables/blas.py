"""The candidates for each BLAS routine: torch's own, then generated code, then the reference."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from bitlathe.dispatch import Candidate, Table
from bitlathe.formats.names import dtype_name
from bitlathe.jit.targets import TARGETS
from bitlathe.jit.types import BF16, F32, I32, TYPE_OF
from bitlathe.kernels.cpu.blas import gemm, reductions, updates
from bitlathe.kernels.cpu.products import Product, products_of
from bitlathe.kernels.problems.blas import BlasKernel, BlasProblem
from bitlathe.kernels.problems.blas_types import HALVES, working_type
from bitlathe.kernels.reference import blas as reference
from bitlathe.kernels.reference import blas_rotations, blas_torch
from bitlathe.kernels.requirements import ON_CPU

RotationBuilder = Callable[..., tuple[Tensor, ...]]


class SuitsTorch:
    def objection(self, problem: BlasProblem, /) -> str | None:
        if len(set(problem.types)) > 1 or problem.types[0] in HALVES:
            return "torch's BLAS is for one type throughout: float32, float64 or complex"
        if problem.backwards:
            return "torch has no negative strides"
        return None


class PlainMemory:
    def objection(self, problem: BlasProblem, /) -> str | None:
        return problem.only_torch


@dataclass(frozen=True)
class SummedBy:
    product: Product

    def objection(self, problem: BlasProblem, /) -> str | None:
        sums = working_type(problem["a"])
        if TYPE_OF.get(sums) != self.product.sum:
            return f"{self.product.name} does not sum in {dtype_name(sums)}"
        if self.product.activation == BF16 != TYPE_OF[problem["a"]]:
            return f"{self.product.name} would round the operands"
        return None


def _candidates(routine: str) -> Iterator[Candidate[BlasProblem, BlasKernel]]:
    if routine in blas_torch.ROUTINES:
        yield Candidate(f"{routine}.torch", blas_torch.build, [SuitsTorch(), PlainMemory()])
    for name, target in TARGETS.items():
        if routine != "gemm":
            build = updates.build if routine in updates.ROUTINES else reductions.build
            yield Candidate(
                f"{routine}.{name}", partial(build, target), [ON_CPU, PlainMemory()], target
            )
            continue
        for product in products_of(target):
            if product.sum in (F32, I32):  # 16-bit sums cannot take the full range of int8
                yield Candidate(
                    f"gemm.{product.name}.{name}",
                    partial(gemm.build, target, product),
                    [ON_CPU, PlainMemory(), SummedBy(product)],
                    target,
                )
    yield Candidate(f"{routine}.reference", reference.build)


def _builder(name: str, function: RotationBuilder) -> Table[BlasProblem, RotationBuilder]:
    return Table(name, [Candidate(f"{name}.reference", lambda _: function)])


TABLES = {
    routine: Table(routine, _candidates(routine))
    for routine in (*updates.ROUTINES, *reductions.ROUTINES, "gemm")
}
ROTATION_BUILDERS = {
    "rotg": _builder("rotg", blas_rotations.rotg),
    "rotmg": _builder("rotmg", blas_rotations.rotmg),
}
