"""Preparing one direction of one recurrent layer: checking its operands and choosing a kernel."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from bitlathe.dispatch import Choice, record
from bitlathe.formats.canonical import Header
from bitlathe.kernels.cells import Cell
from bitlathe.kernels.problems.recurrent import (
    MIDDLE_CODE,
    LayerCall,
    LayerMatrix,
    Outcome,
    QuantizedProduct,
    RecurrentKernel,
    RecurrentProblem,
    Schedule,
    bad_schedule,
    unsigned_grid,
)
from bitlathe.kernels.tables.recurrent import RECURRENT, settle_product
from bitlathe.ops._operands import require_device
from bitlathe.ops._qweight import QWeight

Weight = Tensor | QWeight
Shape = tuple[int, ...]

_COMPENSATIONS = WeakIdKeyDictionary()  # by buffer, since an operator makes its QWeight afresh
_even_schedule = lru_cache(maxsize=16)(Schedule)


class Operands(NamedTuple):
    cell: Cell
    x: Tensor  # [tokens, inputs], step after step
    states: Sequence[Tensor]  # each [batch, its width]
    weights: Sequence[Weight]  # as the cell lists its matrices
    biases: Sequence[Tensor]  # of `ih` and `hh`, or none
    batch_sizes: Tensor | None  # as in a `PackedSequence`; None if every step has the whole batch
    reverse: bool
    spare_input: bool = False  # as in `LayerCall`

    def tensors(self) -> list[Tensor]:
        """Those that can have gradients, with a quantized weight's bytes in its place."""
        weights = [w._buffer if isinstance(w, QWeight) else w for w in self.weights]
        return [self.x, *self.states, *weights, *self.biases]

    def descriptions(self) -> str:
        """A line for each weight, which is empty for a float one."""
        return "\n".join([w._description if isinstance(w, QWeight) else "" for w in self.weights])

    def holding(self, tensors: Sequence[Tensor]) -> "Operands":
        """The same, with other `tensors()`. Quantized weights stay."""
        rest = iter(tensors)
        x, states = next(rest), [next(rest) for _ in self.states]
        pairs = zip(self.weights, rest, strict=False)
        weights = [old if isinstance(old, QWeight) else new for old, new in pairs]
        return Operands(self.cell, x, states, weights, list(rest), self.batch_sizes, self.reverse)

    def in_float(self) -> "Operands":
        weights = [w.dequantize() if isinstance(w, QWeight) else w for w in self.weights]
        return self._replace(weights=weights)


class Prepared(NamedTuple):
    choice: Choice
    kernel: RecurrentKernel
    kinds: tuple[QuantizedProduct | None, ...]

    def run(self, operands: Operands) -> Outcome:
        record(self.choice)
        return self.kernel.forward(layer_of(operands, self.kinds))


def check(operands: Operands) -> None:
    """A module's parameters can be replaced by anything, so their shapes are checked too."""
    cell, x, states, weights, biases, *_ = operands
    shapes = ([each.shape for each in some] for some in (states, weights, biases))
    check_shapes(cell, x.shape, *shapes)
    device = weights[0].device
    for tensor in operands.tensors():
        require_device("input, a state or a parameter", tensor, device)


def check_shapes(
    cell: Cell, x: Shape, states: Sequence[Shape], weights: Sequence[Shape], biases: Sequence[Shape]
) -> None:
    (batch, narrow), hidden = states[0], states[-1][1]
    outputs = cell.gates * hidden
    shapes = {"ih": (outputs, x[1]), "hh": (outputs, narrow), "hr": (narrow, hidden)}
    if narrow != hidden and "hr" not in cell.matrices:
        raise ValueError(f"the states differ in width, {narrow} and {hidden}, with no projection")
    expected = [
        ("state", states[-1], (batch, hidden)),
        *((f"weight_{n}", w, shapes[n]) for n, w in zip(cell.matrices, weights, strict=True)),
        *(("bias", bias, (outputs,)) for bias in biases),
    ]
    for name, found, shape in expected:
        if found != shape:
            raise ValueError(f"the {name} has shape {list(found)}; it must be {list(shape)}")


def layer_of(operands: Operands, kinds: Sequence[QuantizedProduct | None] = ()) -> LayerCall:
    _, x, states, weights, biases, batch_sizes, reverse, spare_input = operands
    matrices = []
    for weight, bias, kind in zip_longest(weights, biases, kinds):
        if isinstance(weight, QWeight):
            grid = _grid_and_compensation(weight) if kind and kind.inputs == "u8" else ()
            matrices.append(LayerMatrix(weight._buffer, bias, weight._layout, *grid))
        else:
            matrices.append(LayerMatrix(weight, bias))
    schedule = _schedule(x.shape[0], states[0].shape[0], batch_sizes)
    return LayerCall(x, states, matrices, schedule, reverse, spare_input)


def product_for(cell: Cell, matrix: str, header: Header, device: str) -> QuantizedProduct:
    is_bounded = cell.bounded_state and (matrix == "hh" or cell.is_stacked)
    return settle_product(header.scheme.matmul, header.format, device, bounded_state=is_bounded)


def prepare(operands: Operands, *, training: bool) -> Prepared:
    check(operands)
    cell, device = operands.cell, operands.x.device.type
    kinds = tuple(
        product_for(cell, name, w._header, device) if isinstance(w, QWeight) else None
        for name, w in zip(cell.matrices, operands.weights, strict=True)
    )
    problem = RecurrentProblem(cell, kinds, operands.x.dtype, device, training)
    return Prepared(*RECURRENT.choose(problem), kinds)


def _grid_and_compensation(weight: QWeight) -> tuple[Tensor, Tensor]:
    """Kernels multiply by `code - 128`, where the input is `(code - shift) / scale`."""
    if weight._buffer not in _COMPENSATIONS:
        assert weight._input_range is not None
        scale, shift = unsigned_grid(*weight._input_range)
        with torch.inference_mode(False):
            sums = weight._layout.unpack(weight._buffer).values().sum(1, dtype=torch.float64)
            grid = sums.new_tensor([scale, shift], dtype=torch.float32)
            _COMPENSATIONS[weight._buffer] = grid, (sums * (MIDDLE_CODE - shift) / grid[0]).float()
    return _COMPENSATIONS[weight._buffer]  # type: ignore[no-any-return]


def _schedule(tokens: int, batch: int, sizes: Tensor | None) -> Schedule:
    if sizes is None and batch and tokens and not tokens % batch:
        return _even_schedule(tokens // batch, batch)
    counts = (
        [] if sizes is None or sizes.dtype != torch.int64 or sizes.dim() != 1 else sizes.tolist()
    )
    ordered = counts and counts == sorted(counts, reverse=True) and counts[-1] > 0
    if sizes is None or not ordered or counts[0] != batch or sum(counts) != tokens:
        raise bad_schedule(batch, tokens)
    return Schedule(len(counts), batch, sizes.cpu())
