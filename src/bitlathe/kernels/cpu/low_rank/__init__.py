"""What LoRAs add to linear layers, `scale * x @ down.T @ up.T`, in two steps.

`Project` makes `scale * x @ down.T` for each *term*, side by side in rows of float32. `Expand`
multiplies those by `up` and sums each layer's terms. Both read the factors where PEFT keeps them,
so a plan holds no copy that training could outdate, and both skip a term whose scale is zero.

The matmul driver would pad a rank of 8 to 32, and takes one pair of matrices a step. Here all
adapters of all layers on the same rows share the two steps. A row's sums are made in the same order
whatever the batch and the team.
"""

from collections.abc import Sequence
from ctypes import addressof, c_float
from functools import lru_cache
from itertools import accumulate
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe.jit.sizes import round_up
from bitlathe.jit.targets import Target
from bitlathe.jit.types import F32, TYPE_OF
from bitlathe.kernels.cpu.linear import Layer, Linear, MatrixSlots
from bitlathe.kernels.cpu.low_rank.loops import SIDE, STRIPE, Expand, Project, Term
from bitlathe.kernels.cpu.products import FLOATS
from bitlathe.kernels.cpu.sources import Strided, plain_arithmetic
from bitlathe.kernels.expressions import Totals, load
from bitlathe.kernels.problems.low_rank import LowRankKernel, LowRankProblem
from bitlathe.kernels.steps import (
    WORTH_SHARING,
    Argument,
    Code,
    NativeCall,
    Scratch,
    Slot,
    Step,
    named,
)

__all__ = ["AdaptedLayer", "Term", "build", "low_rank_steps"]

_KEPT_SHAPES = 256


class AdaptedLayer(NamedTuple):
    out: Slot  # contiguous `[rows, outputs]`
    outputs: int
    terms: Sequence[Term]


def low_rank_steps(
    target: Target,
    problem: LowRankProblem,
    x: Slot,
    rows: Slot,
    columns: int,
    projections: Slot,
    layers: Sequence[AdaptedLayer],
) -> list[Step]:
    """`projections` has room for `[rows, the sum of all ranks]` of float32."""
    ranks = [term.rank for layer in layers for term in layer.terms]
    places, width = accumulate(ranks, initial=0), sum(ranks)
    directions = max(sum(round_up(t.rank, SIDE) for t in layer.terms) for layer in layers)
    stage = directions * STRIPE * F32.size
    shared = {"projections": projections, "rows": rows, "width": width}
    first = named(Project.arguments, **shared, x=x, columns=columns, terms=len(ranks))
    second = named(
        Expand.arguments, **shared, scratch=Scratch(stage), thread_bytes=stage, layers=len(layers)
    )
    for layer in layers:
        placed = (term._replace(place=next(places), outputs=layer.outputs) for term in layer.terms)
        terms = [slot for term in placed for slot in term]
        first += terms
        second += [layer.out, layer.outputs, len(layer.terms), *terms]
    work = prod((rows, width, columns + max(layer.outputs for layer in layers)))
    is_small = isinstance(work, int) and work <= WORTH_SHARING
    project = Code(target.name, Project(problem.x, problem.factors))
    expand = Code(target.name, Expand(problem.factors, problem.out, problem.accumulates))
    return [
        Step(project, first, (), is_small, streams=layers[0].terms[0].down),
        Step(expand, second, (), is_small),
    ]


def build(target: Target, problem: LowRankProblem) -> LowRankKernel:
    """For eager calls, which have one term. A factor's gradient is a job for the matmul driver."""

    @lru_cache(_KEPT_SHAPES)
    def both_steps(rows: int, rank: int, columns: int, outputs: int) -> NativeCall:
        x, down, up, scale, projections, out = map(Argument, range(6))
        layer = AdaptedLayer(out, outputs, [Term(down, up, rank, scale)])
        return NativeCall(low_rank_steps(target, problem, x, rows, columns, projections, [layer]))

    def run(x: Tensor, down: Tensor, up: Tensor, scale: float, out: Tensor) -> Tensor:
        (rank, columns), number = down.shape, c_float(scale)
        rows = x.numel() // columns
        projections = x.new_empty(rows, rank, dtype=torch.float32)
        inputs = x.data_ptr(), down.data_ptr(), up.data_ptr(), addressof(number)
        both_steps(rows, rank, columns, up.shape[0])(
            *inputs, projections.data_ptr(), out.data_ptr()
        )
        return projections

    @lru_cache(_KEPT_SHAPES)
    def product(rows: int, rank: int, columns: int, strides: tuple[int, ...]) -> NativeCall:
        arithmetic, source = plain_arithmetic(FLOATS), Strided(TYPE_OF[problem.x])
        epilogue = load(Totals()).to(problem.factors)
        kernel = Linear(
            arithmetic, torch.float32, epilogue, source, False, by_bands=True, out_step=None
        )
        projections, x, out = map(Argument, range(3))
        layer = Layer(MatrixSlots(x, 1, columns), columns, MatrixSlots(out, *strides))
        return NativeCall(
            [kernel.step(target, MatrixSlots(projections, 1, rank), rank, rows, [layer])]
        )

    def correlate(projections: Tensor, x: Tensor, gradient: Tensor) -> None:
        call = product(projections.shape[0], *gradient.shape, gradient.stride())
        call(projections.data_ptr(), x.data_ptr(), gradient.data_ptr())

    return LowRankKernel(run, correlate)
