"""What a recurrent kernel is asked, and how it is called.

Callers have validated everything, and generated kernels get contiguous tensors.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from bitlathe.formats.names import dtype_name
from bitlathe.formats.panels import Panels
from bitlathe.formats.routes import SMALLEST_ABSMAX, Route
from bitlathe.formats.weights import WeightFormat
from bitlathe.kernels.cells import Cell

TOP_CODE, MIDDLE_CODE = 255, 128  # of u8 inputs


@dataclass(frozen=True)
class QuantizedProduct:
    """How rows meet a quantized matrix."""

    weights: WeightFormat
    route: Route
    # "u8" is codes on a calibrated grid. "paired int8" scales a row so that neither a code nor the
    # sum of an aligned pair of them passes the route's limit. Otherwise the route rounds the rows.
    inputs: Literal["u8", "paired int8"] | None = None

    def __str__(self) -> str:
        rounding = f"{self.inputs} inputs" if self.inputs else f"route {self.route.name}"
        return f"{self.weights}, {rounding}"


@dataclass(frozen=True)
class RecurrentProblem:
    """One direction of one layer."""

    cell: Cell
    matrices: tuple[QuantizedProduct | None, ...]  # as the cell lists them; None is a float matrix
    dtype: torch.dtype
    device: str
    training: bool

    def __str__(self) -> str:
        weights = " and ".join(dict.fromkeys(str(each or "float") for each in self.matrices))
        purpose = "training" if self.training else "inference"
        return f"{self.cell} {purpose} of {dtype_name(self.dtype)} x {weights}, on {self.device}"


class LayerMatrix(NamedTuple):
    data: Tensor  # float values, or a packed buffer
    bias: Tensor | None
    layout: Panels | None = None  # of a packed buffer
    # For u8 inputs: the float32 pair (scale, shift), and what cancels the shift in each output.
    grid: Tensor | None = None
    compensation: Tensor | None = None


def unsigned_grid(low: float, high: float) -> tuple[float, float]:
    """The scale and shift with which codes `round(value * scale + shift)` span this range.

    The shift is whole, so that a zero state has a code of its own.
    """
    low, high = min(low, 0.0), max(high, SMALLEST_ABSMAX)
    scale = TOP_CODE / (high - low)
    return scale, round(-low * scale)


@dataclass(frozen=True)
class Schedule:
    """Which rows each step has. As in a `PackedSequence`, steps are in order and never grow."""

    steps: int
    batch: int
    packed: Tensor | None = None  # int64: the rows of each step, where they differ

    @cached_property
    def starts(self) -> Tensor:
        """The first row of each step, and the number of rows."""
        if self.packed is None:
            return torch.arange(self.steps + 1, device="cpu") * self.batch
        return torch.cat([self.packed.new_zeros(1), self.packed.cumsum(0)])

    def sizes(self) -> list[int]:
        return [self.batch] * self.steps if self.packed is None else self.packed.tolist()


def bad_schedule(batch: int, tokens: int) -> ValueError:
    return ValueError(
        f"batch_sizes must be int64 counts that start at the batch of {batch}, never grow, "
        f"and add up to the {tokens} rows of the input"
    )


class LayerCall(NamedTuple):
    x: Tensor  # [rows, inputs]
    states: Sequence[Tensor]  # each [batch, its width]
    matrices: Sequence[LayerMatrix]
    schedule: Schedule
    reverse: bool
    spare_input: bool = False  # nothing else will read `x`, so the output may take its place


class Outcome(NamedTuple):
    y: Tensor  # [rows, outputs]
    states: Sequence[Tensor]
    kept: Sequence[Tensor] = ()  # as the cell lists them


class Gradients(NamedTuple):
    states: Sequence[Tensor]  # of the initial ones
    arrays: dict[str, Tensor]  # those that the cell lists


class RecurrentKernel(NamedTuple):
    forward: Callable[[LayerCall], Outcome]
    # From an outcome's gradients, with its kept arrays. None if autograd can follow `forward`.
    backward: Callable[[LayerCall, Outcome], Gradients] | None = None
