"""The level 1 routines that fold vectors into a number.

Threads leave a *partial* of two F64 for each chunk; then each instance's partials are combined in
order. Chunks do not depend on the team, so neither does any bit of the result.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from operator import add

import torch

from bitlathe.jit.builder import Builder
from bitlathe.jit.launch import Program
from bitlathe.jit.sizes import ceil_div
from bitlathe.jit.targets import Target
from bitlathe.jit.types import F32, F64, I64
from bitlathe.jit.values import Value
from bitlathe.kernels.cpu.blas.vectors import (
    ARGUMENTS,
    CHUNK,
    Chunk,
    Number,
    Vector,
    bind,
    chunks_per_instance,
    claim_chunks,
    conjugate,
    part_type,
    product,
)
from bitlathe.kernels.problems.blas import BlasCall, BlasKernel, BlasProblem, Strided
from bitlathe.kernels.problems.blas_types import working_type

_PARTIAL = 2  # F64 for each chunk

# Opens a loop over one instance's partials.
Partials = Callable[[], AbstractContextManager[Value]]


class Reduction(ABC):
    vectors = "x"

    def result(self, problem: BlasProblem) -> torch.dtype:
        return problem["result"]

    @abstractmethod
    def fold(self, chunk: Chunk, *vectors: Vector) -> Sequence[Value]:
        """One chunk's partial."""

    @abstractmethod
    def combine(self, v: Builder, partials: Partials, x: Vector) -> Sequence[Value]: ...


def _sum(chunk: Chunk, vectors: Sequence[Vector], add_terms: Callable[..., Number]) -> Number:
    """`add_terms(sums, *blocks)` gives the new sums. Lanes are added up in F64."""
    v, first = chunk.v, vectors[0]
    sums = [v.variable(v.constant(0, first.working, first.block_length)) for _ in range(2)]
    with chunk.blocks(vectors) as (_, blocks):
        old = tuple(part.value for part in sums[: first.parts])
        new = add_terms(old, *(block.load() for block in blocks))
        for part, value in zip(sums, new, strict=False):
            part.value = value
    return tuple(v.reduce(part.value.to(F64), add) for part in sums)


def _abs1(x: Number) -> Value:
    return reduce(add, map(abs, x))


@dataclass(frozen=True)
class Sum(Reduction):
    add_terms: Callable[..., Number]
    vectors: str = "x"

    def fold(self, chunk: Chunk, *vectors: Vector) -> Sequence[Value]:
        return _sum(chunk, vectors, self.add_terms)

    def combine(self, v: Builder, partials: Partials, x: Vector) -> Sequence[Value]:
        total = v.variable(v.constant(0, F64, _PARTIAL))
        with partials() as pair:
            total.value += pair
        return total.value.split(1)


class Norm(Reduction):
    """A partial is a sum of squares, and the power of two that scaled the elements.

    That is 1 unless the sum came close to the ends of its type. Then the chunk, which is in the
    cache by now, is summed again with a scale under which no square overflows or underflows.
    """

    def fold(self, chunk: Chunk, *vectors: Vector) -> Sequence[Value]:
        v, working = chunk.v, vectors[0].working
        safe, rescue = (2.0**90, 2.0**88) if working == F32 else (2.0**900, 2.0**600)
        scale, tried, total = (v.variable(v.constant(number, F64)) for number in (1, 0, 0))

        def add_squares(sums: Number, x: Number) -> Number:
            scaled = [part * scale.value.to(working) for part in x]
            return tuple(v.multiply_add(p, p, old) for p, old in zip(scaled, sums, strict=True))

        with v.repeat(lambda: scale.value.differs(tried.value)):
            total.value, tried.value = reduce(add, _sum(chunk, vectors, add_squares)), scale.value
            with v.when(tried.value.equals(1)):
                scale.value = v.select(total.value > safe, 1 / rescue, scale.value)
                scale.value = v.select(total.value < 1 / safe, rescue, scale.value)
        return total.value, scale.value

    def combine(self, v: Builder, partials: Partials, x: Vector) -> Sequence[Value]:
        common, total = v.variable(v.constant(math.inf, F64)), v.variable(v.constant(0, F64))
        with partials() as pair:
            common.value = v.minimum(pair[1], common.value)
        with partials() as pair:
            ratio = common.value / pair[1]
            total.value += pair[0] * ratio * ratio
        return [v.intrinsic("sqrt", total.value) / common.value]


@dataclass(frozen=True)
class FirstBest(Reduction):
    """A partial is the highest `sign * abs1` and its first position. NaN wins only in front."""

    sign: int

    def result(self, problem: BlasProblem) -> torch.dtype:
        return torch.int64

    def fold(self, chunk: Chunk, *vectors: Vector) -> Sequence[Value]:
        v, working, lanes = chunk.v, vectors[0].working, vectors[0].block_length
        best, start = (v.variable(v.constant(number, working, lanes)) for number in (-math.inf, 0))
        with chunk.blocks(vectors, padding=math.nan) as (position, (block,)):
            scores = _abs1(block.load()) * self.sign
            start.value = v.select(scores > best.value, position.to(working), start.value)
            best.value = v.maximum(scores, best.value)
        highest = v.reduce(best.value, v.maximum)
        positions = start.value + v.constant(range(lanes), working)
        first = v.reduce(v.select(best.value.equals(highest), positions, CHUNK), v.minimum)
        return highest.to(F64), first.to(F64) + chunk.first.to(F64)

    def combine(self, v: Builder, partials: Partials, x: Vector) -> Sequence[Value]:
        best = v.variable(v.constant([-math.inf, 0], F64))
        with partials() as pair:
            best.value = v.select(pair[0] > best.value[0], pair, best.value)
        front = _abs1(x.element(0).load())
        return [v.select(front.differs(front), 0, best.value[1].to(I64))]


ROUTINES: dict[str, Reduction] = {
    "dot": Sum(lambda sums, x, y: product(x, y, sums), "xy"),
    "dotc": Sum(lambda sums, x, y: product(conjugate(x), y, sums), "xy"),
    "nrm2": Norm(),
    "asum": Sum(lambda sums, x: (sums[0] + _abs1(x),)),
    "iamax": FirstBest(1),
    "iamin": FirstBest(-1),
}


def _vector(v: Builder, problem: BlasProblem, name: str, instance: Value) -> Vector:
    return Vector(v, name, problem["x"], part_type(working_type(problem["x"])), instance)


def generate_fold(problem: BlasProblem, v: Builder) -> None:
    reduction, partials = ROUTINES[problem.routine], ARGUMENTS.pointer(v, "scratch", F64)
    with claim_chunks(v) as chunk:
        vectors = [_vector(v, problem, name, chunk.instance) for name in reduction.vectors]
        (partials + chunk.index * _PARTIAL).store(v.join(reduction.fold(chunk, *vectors)))


def generate_combine(problem: BlasProblem, v: Builder) -> None:
    reduction, each = ROUTINES[problem.routine], chunks_per_instance(v)
    with v.loop(*v.share(ARGUMENTS.integer(v, "instances"))) as instance:

        @contextmanager
        def partials() -> Iterator[Value]:
            with v.loop(instance * each, (instance + 1) * each) as index:
                yield (ARGUMENTS.pointer(v, "scratch", F64) + index * _PARTIAL).load(_PARTIAL)

        parts = reduction.combine(v, partials, _vector(v, problem, "x", instance))
        result = Vector(v, "z", reduction.result(problem), parts[0].type, instance)
        result.element(0).store(tuple(parts[: result.parts]))


def build(target: Target, problem: BlasProblem) -> BlasKernel:
    steps = {"fold": partial(generate_fold, problem), "combine": partial(generate_combine, problem)}
    program = Program.compile(target, steps)

    def bind_with_partials(operands: Sequence[Strided]) -> BlasCall:
        chunks = operands[-1].tensor.numel() * ceil_div(operands[0].tensor.shape[-1], CHUNK)
        return bind(program, operands, scratch_bytes=chunks * _PARTIAL * F64.size)

    return bind_with_partials
