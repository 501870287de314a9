"""The level 1 routines that write vectors. Each is a function from old blocks to new ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from bitlathe.jit.builder import Builder
from bitlathe.jit.launch import Program
from bitlathe.jit.targets import Target
from bitlathe.kernels.cpu.blas.vectors import (
    Number,
    Vector,
    bind,
    claim_chunks,
    conjugate,
    part_type,
    product,
    scalar,
)
from bitlathe.kernels.problems.blas import ROTM_IDENTITY, BlasKernel, BlasProblem
from bitlathe.kernels.problems.blas_types import f64, working_type


@dataclass(frozen=True)
class Update:
    vectors: str
    written: str
    formula: Callable[..., Sequence[Number]]  # (*vectors, *scalars) to what is written
    scalars: tuple[str, ...] = ()
    moves_bits: bool = False  # so it converts nothing, not even a NaN


def _transform(
    x: Number, y: Number, h11: Number, h21: Number, h12: Number, h22: Number
) -> Sequence[Number]:
    return product(h11, x, product(h12, y)), product(h22, y, product(h21, x))


def _rotate(x: Number, y: Number, c: Number, s: Number) -> Sequence[Number]:
    return _transform(x, y, c[:1], tuple(-part for part in conjugate(s)), s, c[:1])


ROUTINES = {
    "axpy": Update("xy", "y", lambda x, y, alpha: [product(alpha, x, y)], ("alpha",)),
    "scal": Update("x", "x", lambda x, alpha: [product(alpha, x)], ("alpha",)),
    "copy": Update("xy", "y", lambda x, y: [x], moves_bits=True),
    "swap": Update("xy", "xy", lambda x, y: [y, x], moves_bits=True),
    "rot": Update("xy", "xy", _rotate, ("c", "s")),
    "rotm": Update("xy", "xy", _transform),
}


def generate(problem: BlasProblem, v: Builder) -> None:
    update, dtype = ROUTINES[problem.routine], problem["x"]
    working = part_type(dtype if update.moves_bits else working_type(dtype))
    scalars = [scalar(v, i, problem[name], working) for i, name in enumerate(update.scalars)]
    with claim_chunks(v) as chunk:
        wanted = chunk.first < chunk.stop
        if problem.routine == "rotm":  # its scalars differ between instances
            param = Vector(v, "z", f64, working, chunk.instance)
            (flag,), *scalars = (param.element(i).load() for i in range(5))
            wanted = flag.differs(ROTM_IDENTITY)
        vectors = {name: Vector(v, name, dtype, working, chunk.instance) for name in update.vectors}
        written = [vectors[name] for name in update.written]
        with v.when(wanted), chunk.blocks(list(vectors.values()), written=written) as (_, blocks):
            results = update.formula(*(block.load() for block in blocks), *scalars)
            for name, result in zip(update.written, results, strict=True):
                blocks[update.vectors.index(name)].store(result)


def build(target: Target, problem: BlasProblem) -> BlasKernel:
    return partial(bind, Program.compile(target, {problem.routine: partial(generate, problem)}))
