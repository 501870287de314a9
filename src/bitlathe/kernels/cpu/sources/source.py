"""What the driver asks of a source of weights."""

from collections.abc import Callable, Sequence
from typing import Protocol

from bitlathe.jit.types import Type
from bitlathe.jit.values import Value
from bitlathe.kernels.cpu.activations import EncodedRows
from bitlathe.kernels.cpu.operands import Operands, Staged
from bitlathe.kernels.cpu.products import Arithmetic
from bitlathe.kernels.cpu.strided_matrix import StridedMatrix

Correction = Callable[[Value, Value], Value]  # from a row of a tile and its totals to the true ones


class WeightStripe(Protocol):
    """The weights of one tile's width of outputs."""

    def streamed(self, rows: Value, *, reads_ahead: bool) -> Operands:
        """For a tile that reads each weight once, from memory."""

    def fill(self, staged: Staged, stop: Value) -> None:
        """Write the stage's columns, up to `stop`, as the product wants them."""

    def fetching(self, staged: Staged, stop: Value, first: Value, rows: Value) -> Operands:
        """The stage for the tile at row `first` of `rows`, which prefetches some of the next."""

    def correction(self, rows: Callable[[], Sequence[EncodedRows]]) -> Correction:
        """Whatever the format adds to the totals of a tile's rows, once all columns are summed."""


class Source(Protocol):
    """A hashable description of a layout. Its matrices are `[outputs, columns]`."""

    @property
    def type(self) -> Type:
        """What the strides of its matrices count."""

    def stripe(self, arithmetic: Arithmetic, weights: StridedMatrix, first: Value) -> WeightStripe:
        """The one that starts at output `first`."""

    def encode(self, x: StridedMatrix, encoded: EncodedRows, weights: StridedMatrix) -> None:
        """Encode all rows of `x` to meet these weights."""
