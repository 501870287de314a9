"""Planning a call to the time loop: threads, bands, memory and the argument block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial

import torch
from torch import Tensor

from bitlathe.jit.builder import Builder
from bitlathe.jit.launch import team_size
from bitlathe.jit.sizes import ceil_div
from bitlathe.jit.targets import Target
from bitlathe.jit.types import F32
from bitlathe.kernels.cells import BY_GATE, CARRIED, NARROW
from bitlathe.kernels.cpu.matmul import BAND_ROWS
from bitlathe.kernels.cpu.products import FLOATS, Arithmetic, products_of
from bitlathe.kernels.cpu.recurrent import loop
from bitlathe.kernels.cpu.recurrent.encoders import PAIRED_BYTES
from bitlathe.kernels.cpu.recurrent.multiplier import Multiplier
from bitlathe.kernels.cpu.recurrent.plan import Pass, Sizes
from bitlathe.kernels.cpu.sources import PACKED, Strided, plain_arithmetic
from bitlathe.kernels.problems.recurrent import (
    Gradients,
    LayerCall,
    LayerMatrix,
    Outcome,
    QuantizedProduct,
    RecurrentKernel,
    RecurrentProblem,
)
from bitlathe.kernels.reference.recurrent import on_grid
from bitlathe.kernels.steps import WORTH_SHARING, Argument, Code, NativeCall, Scratch, Slot, Step

_ROWS = min(96, BAND_ROWS)  # multiplied at once; they share the second-level cache with weights
_WORTH_MEETING = 1 << 16  # multiplications in a step; fewer take less time than a barrier
_FEW_WEIGHTS = 1 << 17  # every thread can keep all of them, and need never meet another
_FLOATS = Multiplier(plain_arithmetic(FLOATS), Strided(F32))

Shape = Sequence[Slot]
_Prepare = Callable[..., tuple[NativeCall, list[tuple[int, int]]]]


@dataclass(frozen=True)
class _TimeLoop:
    plan: Pass

    def generate(self, v: Builder) -> None:
        loop.generate(self.plan, v)


def _run(
    prepare: _Prepare,
    layer: LayerCall,
    matrices: list[Tensor | None],
    given: list[Tensor],
    reverse: bool,
) -> list[Tensor]:
    """Run the pass on its first arrays, and return all. A matrix is data, bias and grid."""
    x, states, _, schedule, _, _ = layer
    sizes = schedule.steps, x.shape, states[0].shape, states[-1].shape
    native, shapes = prepare(*sizes, team_size())
    arrays = given + [given[0].new_empty(*shape) for shape in shapes[len(given) :]]
    addresses = [0 if t is None else t.data_ptr() for t in matrices + arrays]
    native(schedule.starts.data_ptr(), reverse, *addresses)
    return arrays


def _prepare(
    plan: Pass, steps: int, x: torch.Size, h: torch.Size, c: torch.Size, threads: int
) -> tuple[NativeCall, list[tuple[int, int]]]:
    """The call for one shape and team, and the shapes of its arrays."""
    operands = map(Argument, range(2 + 3 * len(plan.multipliers) + len(plan.arrays)))
    step = time_step(plan, steps, x, h, c, threads, [*operands])
    return NativeCall([step]), array_shapes(plan, x, h, c)


def time_step(
    plan: Pass, steps: int, x: Shape, h: Shape, c: Shape, threads: int, operands: Sequence[Slot]
) -> Step:
    """`operands` are each step's first row, `reverse`, three for each matrix, and the arrays."""
    (_, inputs), (batch, narrow), (_, hidden) = x, h, c
    outputs = plan.cell.gates * hidden
    share_units = batch < threads or outputs * narrow > _FEW_WEIGHTS
    step_work = batch * outputs * (inputs + narrow)
    if steps * step_work < WORTH_SHARING or (share_units and step_work < _WORTH_MEETING):
        threads = 1
    sequences = batch if share_units else ceil_div(batch, threads)
    bands = ceil_div(sequences, _ROWS)
    band = ceil_div(sequences, bands)
    chunks = ceil_div(steps, _ROWS // band)
    chunk = ceil_div(steps, chunks) if plan.is_forward else 1
    keep = bands * chunks > 1, bands * steps > 1
    sizes = Sizes(steps, batch, inputs, hidden, narrow, band, chunk, share_units, *keep)
    # The team may turn out smaller, and each share larger.
    size = max(n * plan.places(sizes, n if share_units else 1).size for n in range(1, threads + 1))
    # Each multiplier is a function of its own, so that all cells share it.
    slots = [*sizes, *(Code(plan.target.name, each) for each in plan.multipliers), Scratch(0, size)]
    code = Code(plan.target.name, _TimeLoop(plan))
    return Step(code, [*slots, *operands], is_small=threads == 1)


def array_shapes(plan: Pass, x: Shape, h: Shape, c: Shape) -> list[tuple[Slot, Slot]]:
    (tokens, _), (batch, narrow), (_, hidden) = x, h, c
    widths = dict.fromkeys(NARROW, narrow) | dict.fromkeys(BY_GATE, plan.cell.gates * hidden)
    return [(batch if a in CARRIED else tokens, widths.get(a, hidden)) for a in plan.arrays]


@cache
def _preparer(plan: Pass) -> _Prepare:
    """With a memory of its own, since hashing a pass takes as long as a small layer."""
    return lru_cache(maxsize=256)(partial(_prepare, plan))


def _multiplier(target: Target, quantized: QuantizedProduct | None) -> Multiplier:
    if quantized is None:
        return _FLOATS
    weights, route = quantized.weights, quantized.route
    products = [PAIRED_BYTES] if quantized.inputs == "paired int8" else products_of(target)
    product = next(each for each in products if each.objection(weights, route) is None)
    return Multiplier(Arithmetic(weights, route, product), PACKED, quantized.inputs)


def _floats(x: Tensor) -> Tensor:
    return x if x.dtype is torch.float32 else x.float()  # the test is quicker than the call


def _readable(matrices: Sequence[LayerMatrix]) -> list[Tensor | None]:
    """In float32, with any compensation folded into the bias."""
    parts: list[Tensor | None] = []
    for data, bias, layout, grid, compensation in matrices:
        if compensation is not None:
            bias = compensation if bias is None else compensation + bias
        parts += data if layout else _floats(data), None if bias is None else _floats(bias), grid
    return parts


def forward_pass(target: Target, problem: RecurrentProblem) -> Pass:
    multipliers = tuple(_multiplier(target, quantized) for quantized in problem.matrices)
    return Pass(target, problem.cell, "training" if problem.training else "inference", multipliers)


def build(target: Target, problem: RecurrentProblem) -> RecurrentKernel:
    cell, dtype, onward = problem.cell, problem.dtype, _preparer(forward_pass(target, problem))
    back = _preparer(Pass(target, cell, "backward", (_FLOATS,) * len(problem.matrices)))
    count = len(cell.states)

    def forward(layer: LayerCall) -> Outcome:
        x, (h, *rest) = _floats(layer.x), layer.states
        h = on_grid(_floats(h), layer.matrices[1].grid)
        given = [x, h, h.clone(), *[_floats(state).clone() for state in rest]]
        # A chunk's inputs have all been read by the time that its first output is written.
        if layer.spare_input and x.shape[1] == h.shape[1]:
            given.append(x)
        arrays = _run(onward, layer, _readable(layer.matrices), given, layer.reverse)
        *final, y = arrays[2 : 3 + count]
        if dtype is not torch.float32:
            y, *final = (array.to(dtype) for array in (y, *final))
        return Outcome(y, final, arrays[-len(cell.kept) :] if problem.training else ())

    def backward(layer: LayerCall, gradients: Outcome) -> Gradients:
        states = [state.float().clone() for state in gradients.states]
        given = [gradients.y.float(), *states, *(array.float() for array in gradients.kept)]
        matrices = _readable([LayerMatrix(matrix.data, bias=None) for matrix in layer.matrices])
        arrays = _run(back, layer, matrices, given, not layer.reverse)
        return Gradients(states, dict(zip(cell.gradients, arrays[len(given) :], strict=True)))

    return RecurrentKernel(forward, backward)
