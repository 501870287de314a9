"""Planning a call to the time loop: threads, bands, memory and the argument block."""

from collections.abc import Sequence
from functools import cache, cached_property, lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe.jit.compiler import Module
from bitlathe.jit.launch import Program, team_size
from bitlathe.jit.scratch import scratch
from bitlathe.jit.sizes import ceil_div
from bitlathe.jit.targets import Target
from bitlathe.kernels.cells import BY_GATE, CARRIED, NARROW
from bitlathe.kernels.cpu.matmul import BAND_ROWS
from bitlathe.kernels.cpu.products import Arithmetic, products_of
from bitlathe.kernels.cpu.recurrent import loop
from bitlathe.kernels.cpu.recurrent.dense import Dense
from bitlathe.kernels.cpu.recurrent.multiplier import Multiplier
from bitlathe.kernels.cpu.recurrent.packed import PAIRED_BYTES, Packed
from bitlathe.kernels.cpu.recurrent.plan import Pass, Sizes
from bitlathe.kernels.problems.recurrent import (
    Gradients,
    Layer,
    Matrix,
    Outcome,
    QuantizedProduct,
    RecurrentKernel,
    RecurrentProblem,
)
from bitlathe.kernels.reference.recurrent import on_grid

_ROWS = min(96, BAND_ROWS)  # multiplied at once; they share the second-level cache with weights
_WORTH_WAKING = 1 << 17  # multiplications in a call; fewer take less time than waking a thread
_WORTH_MEETING = 1 << 16  # in a step; fewer take less time than a barrier
_FEW_WEIGHTS = 1 << 17  # every thread can keep all of them, and need never meet another


class _Call(NamedTuple):
    """What a pass does for one shape and team."""

    fixed: tuple[int, ...]  # the first arguments
    threads: int
    scratch_bytes: int
    shapes: list[tuple[int, int]]  # of the arrays


class _Native:
    """One pass, compiled when it is first run."""

    def __init__(self, plan: Pass) -> None:
        self.plan = plan
        self._planned = lru_cache(maxsize=256)(self._plan_call)

    @cached_property
    def _program(self) -> Program:
        return Program.compile(self.plan.target, {"recur": partial(loop.generate, self.plan)})

    def __call__(
        self, layer: Layer, matrices: list[Tensor | None], given: list[Tensor], reverse: bool
    ) -> list[Tensor]:
        """Run the pass on its first arrays, and return all. A matrix is data, bias and grid."""
        x, states, _, schedule, _, _ = layer
        call = self._planned(
            schedule.steps, x.shape, states[0].shape, states[-1].shape, team_size()
        )
        arrays = given + [given[0].new_empty(*shape) for shape in call.shapes[len(given) :]]
        addresses = [0 if t is None else t.data_ptr() for t in matrices + arrays]
        _, memory, _owner = scratch(call.scratch_bytes)
        starts = schedule.starts.data_ptr()
        block = self.plan.arguments.pack(*call.fixed, starts, reverse, memory, *addresses)
        self._program(block, call.threads)
        return arrays

    def _plan_call(
        self, steps: int, x: torch.Size, h: torch.Size, c: torch.Size, threads: int
    ) -> _Call:
        plan, (tokens, inputs), (batch, narrow), (_, hidden) = self.plan, x, h, c
        outputs = plan.cell.gates * hidden
        share_units = batch < threads or outputs * narrow > _FEW_WEIGHTS
        step_work = batch * outputs * (inputs + narrow)
        if steps * step_work < _WORTH_WAKING or (share_units and step_work < _WORTH_MEETING):
            threads = 1
        sequences = batch if share_units else ceil_div(batch, threads)
        bands = ceil_div(sequences, _ROWS)
        band = ceil_div(sequences, bands)
        chunks = ceil_div(steps, _ROWS // band)
        chunk = ceil_div(steps, chunks) if plan.is_forward else 1
        keep = bands * chunks > 1, bands * steps > 1
        sizes = Sizes(steps, batch, inputs, hidden, narrow, band, chunk, share_units, *keep)
        # The team may turn out smaller, and each share larger.
        teams = range(1, threads + 1)
        size = max(n * plan.places(sizes, n if share_units else 1).size for n in teams)
        functions = (_function(plan.target, each) for each in plan.multipliers)
        widths = dict.fromkeys(NARROW, narrow) | dict.fromkeys(BY_GATE, outputs)
        shapes = [(batch if a in CARRIED else tokens, widths.get(a, hidden)) for a in plan.arrays]
        return _Call((*sizes, *functions), threads, size, shapes)


@cache
def _function(target: Target, multiplier: Multiplier) -> int:
    """In a module of its own, so that all cells share it."""
    return Module.generate(target, {"multiply": multiplier.generate}).load()["multiply"]


def _multiplier(target: Target, quantized: QuantizedProduct | None) -> Multiplier:
    if quantized is None:
        return Dense(transposed=False)
    weights, route = quantized.weights, quantized.route
    products = [PAIRED_BYTES] if quantized.inputs == "paired int8" else products_of(target)
    product = next(each for each in products if each.objection(weights, route) is None)
    return Packed(Arithmetic(weights, route, product), quantized.inputs)


def _readable(matrices: Sequence[Matrix]) -> list[Tensor | None]:
    """In float32, with any compensation folded into the bias."""
    parts: list[Tensor | None] = []
    for data, bias, layout, grid, compensation in matrices:
        if compensation is not None:
            bias = compensation if bias is None else compensation + bias
        parts += data if layout else data.float(), None if bias is None else bias.float(), grid
    return parts


_native = cache(_Native)


def build(target: Target, problem: RecurrentProblem) -> RecurrentKernel:
    cell, dtype = problem.cell, problem.dtype
    multipliers = tuple(_multiplier(target, quantized) for quantized in problem.matrices)
    onward = _native(
        Pass(target, cell, "training" if problem.training else "inference", multipliers)
    )
    back = _native(Pass(target, cell, "backward", (Dense(transposed=True),) * len(multipliers)))

    count = len(cell.states)

    def forward(layer: Layer) -> Outcome:
        x, (h, *rest) = layer.x.float(), layer.states
        h = on_grid(h.float(), layer.matrices[1].grid)
        given = [x, h, h.clone(), *[state.float().clone() for state in rest]]
        # A chunk's inputs have all been read by the time that its first output is written.
        if layer.spare_input and x.shape[1] == h.shape[1]:
            given.append(x)
        arrays = onward(layer, _readable(layer.matrices), given, layer.reverse)
        *final, y = arrays[2 : 3 + count]
        if dtype is not torch.float32:
            y, *final = (array.to(dtype) for array in (y, *final))
        return Outcome(y, final, arrays[-len(cell.kept) :] if problem.training else ())

    def backward(layer: Layer, gradients: Outcome) -> Gradients:
        states = [state.float().clone() for state in gradients.states]
        given = [gradients.y.float(), *states, *(array.float() for array in gradients.kept)]
        matrices = _readable([Matrix(matrix.data, bias=None) for matrix in layer.matrices])
        arrays = back(layer, matrices, given, not layer.reverse)
        return Gradients(states, dict(zip(cell.gradients, arrays[len(given) :], strict=True)))

    return RecurrentKernel(forward, backward)
