"""Planning a call to the time loop: threads, bands, memory and the argument block."""

from collections.abc import Mapping, Sequence
from functools import cache, cached_property, lru_cache, partial

import torch
from torch import Tensor

from bitlathe.jit.compiler import Module
from bitlathe.jit.launch import Program, team_size
from bitlathe.jit.scratch import scratch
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
    Quantized,
    RecurrentKernel,
    RecurrentProblem,
)
from bitlathe.kernels.reference.recurrent import on_grid

_ROWS = min(96, BAND_ROWS)  # multiplied at once; they share the second-level cache with weights
_WORTH_WAKING = 1 << 17  # multiplications in a call; fewer take less time than waking a thread
_WORTH_MEETING = 1 << 16  # in a step; fewer take less time than a barrier
_FEW_WEIGHTS = 1 << 17  # every thread can keep all of them, and need never meet another


class _Native:
    """One pass, compiled when it is first run."""

    def __init__(self, plan: Pass) -> None:
        self.plan = plan
        self._planned = lru_cache(maxsize=256)(self._plan_call)

    @cached_property
    def _program(self) -> Program:
        generators = {"recur": partial(loop.generate, self.plan)}
        return Program.of(Module.generate(self.plan.target, generators).load()["recur"])

    def __call__(
        self, layer: Layer, matrices: Sequence[Matrix], given: Mapping[str, Tensor], reverse: bool
    ) -> dict[str, Tensor]:
        """Run the pass on the given arrays, and return them with those that it filled."""
        plan, schedule, (tokens, inputs) = self.plan, layer.schedule, layer.x.shape
        hidden, narrow = layer.states[-1].shape[1], layer.states[0].shape[1]
        shape = schedule.steps, schedule.batch, inputs, hidden, narrow
        fixed, threads, size = self._planned(shape, team_size())

        def new(name: str) -> Tensor:
            gates = plan.cell.gates if name in BY_GATE else 1
            rows = schedule.batch if name in CARRIED else tokens
            width = narrow if name in NARROW else gates * hidden
            return layer.x.new_empty((rows, width), dtype=torch.float32)

        arrays = {name: given[name] if name in given else new(name) for name in plan.arrays}
        tensors = [part for matrix in matrices for part in (matrix.data, matrix.bias, matrix.grid)]
        addresses = [0 if t is None else t.data_ptr() for t in (*tensors, *arrays.values())]
        _, memory, _owner = scratch(size)
        block = plan.arguments.pack(*fixed, schedule.starts.data_ptr(), reverse, memory, *addresses)
        self._program(block, threads)
        return arrays

    def _plan_call(self, shape: tuple[int, ...], threads: int) -> tuple[tuple[int, ...], int, int]:
        """The first arguments, the threads to use, and the bytes of scratch memory."""
        steps, batch, inputs, hidden, narrow = shape
        outputs = self.plan.cell.gates * hidden
        share_units = batch < threads or outputs * narrow > _FEW_WEIGHTS
        step_work = batch * outputs * (inputs + narrow)
        if steps * step_work < _WORTH_WAKING or (share_units and step_work < _WORTH_MEETING):
            threads = 1
        sequences = batch if share_units else -(-batch // threads)
        bands = -(-sequences // _ROWS)
        band = -(-sequences // bands)
        chunks = -(-steps // (_ROWS // band))
        chunk = -(-steps // chunks) if self.plan.is_forward else 1
        keep = bands * chunks > 1, bands * steps > 1
        sizes = Sizes(steps, batch, inputs, hidden, narrow, band, chunk, share_units, *keep)
        # The team may turn out smaller, and each share larger.
        teams = range(1, threads + 1)
        size = max(n * self.plan.places(sizes, n if share_units else 1).size for n in teams)
        functions = (_function(self.plan.target, each) for each in self.plan.multipliers)
        return (*sizes, *functions), threads, size


@cache
def _function(target: Target, multiplier: Multiplier) -> int:
    """In a module of its own, so that all cells share it."""
    return Module.generate(target, {"multiply": multiplier.generate}).load()["multiply"]


def _multiplier(target: Target, quantized: Quantized | None) -> Multiplier:
    if quantized is None:
        return Dense(transposed=False)
    weights, route = quantized.weights, quantized.route
    products = [PAIRED_BYTES] if quantized.inputs == "paired int8" else products_of(target)
    product = next(each for each in products if each.objection(weights, route) is None)
    return Packed(Arithmetic(weights, route, product), quantized.inputs)


def _f32(tensor: Tensor, *, copy: bool = False) -> Tensor:
    if tensor.dtype is torch.float32 and tensor.is_contiguous():
        return tensor.clone() if copy else tensor
    return tensor.new_empty(tensor.shape, dtype=torch.float32).copy_(tensor)


def _readable(matrix: Matrix) -> Matrix:
    """In float32, with the compensation folded into the bias."""
    data, bias, layout, grid, compensation = matrix
    if compensation is not None:
        bias = compensation if bias is None else compensation + bias
    return Matrix(
        data if layout else _f32(data), None if bias is None else _f32(bias), layout, grid
    )


_native = cache(_Native)


def build(target: Target, problem: RecurrentProblem) -> RecurrentKernel:
    cell, dtype = problem.cell, problem.dtype
    multipliers = tuple(_multiplier(target, quantized) for quantized in problem.matrices)
    onward = _native(
        Pass(target, cell, "training" if problem.training else "inference", multipliers)
    )
    back = _native(Pass(target, cell, "backward", (Dense(transposed=True),) * len(multipliers)))

    def forward(layer: Layer) -> Outcome:
        initial = on_grid(_f32(layer.states[0]), layer.matrices[1].grid)
        states = (_f32(state, copy=True) for state in (initial, *layer.states[1:]))
        given = dict(zip(cell.states, states, strict=True), input=_f32(layer.x), initial_h=initial)
        # A chunk's inputs have all been read by the time that its first output is written.
        if layer.spare_input and layer.x.shape[1] == initial.shape[1]:
            given["y"] = given["input"]
        arrays = onward(layer, list(map(_readable, layer.matrices)), given, layer.reverse)
        y, *final = (arrays[name] for name in ("y", *cell.states))
        if dtype is not torch.float32:
            y, *final = (array.to(dtype) for array in (y, *final))
        return Outcome(y, final, [arrays[name] for name in cell.kept] if problem.training else ())

    def backward(layer: Layer, gradients: Outcome) -> Gradients:
        names = [f"d{state}" for state in cell.states]
        given = dict(zip(cell.kept, map(_f32, gradients.kept), strict=True), dy=_f32(gradients.y))
        given.update(zip(names, (_f32(each, copy=True) for each in gradients.states), strict=True))
        matrices = [Matrix(_f32(matrix.data), None) for matrix in layer.matrices]
        arrays = back(layer, matrices, given, not layer.reverse)
        return Gradients([arrays[n] for n in names], {n: arrays[n] for n in cell.gradients})

    return RecurrentKernel(forward, backward)
