"""The transpose of a packed matrix, as a source for the matmul: what a backward pass multiplies by.

Its scales now vary along the sum, so codes cannot be multiplied as they are. A segment of weights
is decoded to floats on the stack, rounded to bytes anew if the product takes integers, and then
staged like any plain matrix. Rotation and column scales are left for the caller to undo.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from bitlathe.formats.panels import BLOCK, LINE, PANEL
from bitlathe.formats.routes import BYTE_LIMIT, SMALLEST_ABSMAX
from bitlathe.formats.weights import WeightFormat
from bitlathe.jit.sizes import CACHE_LINE, round_up
from bitlathe.jit.types import F32, I8, U8, Type
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.activations import EncodedRows, encode_row, read_blocks
from bitlathe.kernels.cpu.decode import Block, PackedMatrix
from bitlathe.kernels.cpu.operands import Staged
from bitlathe.kernels.cpu.products import Arithmetic
from bitlathe.kernels.cpu.sources.source import Correction
from bitlathe.kernels.cpu.sources.strided import StridedStripe
from bitlathe.kernels.cpu.strided_matrix import StridedMatrix


class TransposedStripe:
    """Columns `first` on of `weights` are its outputs, and its sum starts at row `top`."""

    def __init__(
        self, arithmetic: Arithmetic, weights: PackedMatrix, first: Value, top: Value
    ) -> None:
        self._v = v = first.builder
        self._arithmetic, self._weights, self._first, self._top = arithmetic, weights, first, top
        self._width = arithmetic.tile(v.target).columns
        self._pitch = arithmetic.segment + CACHE_LINE  # so that lines fall in different cache sets
        self._floats, self._bytes = self._lines(F32), self._lines(I8)

    def streamed(self, rows: Value, *, reads_ahead: bool) -> NoReturn:
        raise NotImplementedError("it is only staged: its kernel needs few_rows=False")

    def fill(self, staged: Staged, stop: Value) -> None:
        v, arithmetic = self._v, self._arithmetic
        with v.loop(staged.first, stop, arithmetic.segment) as start:
            length = v.minimum(stop - start, arithmetic.segment)
            self._decode(self._top + start, length)
            if arithmetic.is_integer:
                self._round(length, staged.scales(start, 0))
            lines = self._bytes if arithmetic.is_integer else self._floats
            sides = v.index(self._width), stop, v.index(self._pitch), v.index(1)
            plain = StridedStripe(arithmetic, StridedMatrix(lines + -start, *sides), v.index(0))
            plain.copy(staged, start, start + length)

    def fetching(self, staged: Staged, stop: Value, first: Value, rows: Value) -> Staged:
        return staged

    def correction(self, rows: Callable[[], Sequence[EncodedRows]]) -> Correction:
        return lambda row, totals: totals

    def _lines(self, type: Type) -> Pointer:
        """Room for a segment of each output."""
        room = self._v.stack(U8, self._width * self._pitch * type.size + CACHE_LINE)
        return self._v.pointer(round_up(room.address, CACHE_LINE), type)

    def _decode(self, top: Value, length: Value) -> None:
        """Past the last panel it repeats that one, which meets the zeros that pad the rows."""
        v, weights, lanes = self._v, self._weights, min(self._v.lanes(), PANEL)
        column = self._first & -BLOCK
        with v.loop(0, length, lanes) as done:
            panel, row = v.minimum((top + done) // PANEL, weights.panels - 1), done % PANEL
            strip, places = weights.strip(panel, row, lanes), self._floats + done
            later = strip.block(column) + weights.panel_bytes * (self._arithmetic.segment // PANEL)
            for line in range(weights.format.number.bits):
                (later + line * LINE).prefetch(level=2)
            for part in range(0, BLOCK, self._width):  # a narrow stripe is a part of a block
                with v.when((self._first - column).equals(part)):
                    block = Block(strip, column, None)
                    for output in range(self._width):
                        (places + output * self._pitch).store(block.weights(part + output))
            if weights.format.rank:
                self._add_low_rank(places, panel * PANEL + row, lanes)

    def _add_low_rank(self, places: Pointer, row: Value, lanes: int) -> None:
        v, weights, together = self._v, self._weights, 8
        up, down = weights.extra("up") + row, weights.extra("down") + self._first
        with v.loop(0, self._width, together) as output:
            lines = [places + (output + n) * self._pitch for n in range(together)]
            totals = [v.variable(line.load(lanes)) for line in lines]
            with v.loop(weights.format.rank) as direction:
                ups = (up + direction * weights.panels * PANEL).load(lanes).to(F32)
                downs = down + (direction * weights.padded_columns + output)
                for n, total in enumerate(totals):
                    total.value = v.multiply_add((downs + n).load().to(F32), ups, total.value)
            for line, total in zip(lines, totals, strict=True):
                line.store(total.value)

    def _round(self, length: Value, scales: Pointer) -> None:
        """With a scale for each output."""
        v = self._v
        with v.loop(self._width) as output:
            floats, codes = (lines + output * self._pitch for lines in (self._floats, self._bytes))
            largest = v.variable(v.constant(SMALLEST_ABSMAX, F32, BLOCK))
            with v.loop(0, length, BLOCK) as at:
                largest.value = v.maximum(largest.value, abs((floats + at).load(BLOCK)))
            absmax = v.reduce(largest.value, v.maximum)
            (scales + output).store(absmax / BYTE_LIMIT)
            with v.loop(0, length, BLOCK) as at:
                scaled = (floats + at).load(BLOCK) * (BYTE_LIMIT / absmax)
                (codes + at).store(v.nearest_integer(scaled).to(I8))


@dataclass(frozen=True)
class Transposed:
    """A step may sum over only some rows of the packed matrix. Panels have no strides, so in their
    place it gives the number of all rows, and the first one that it takes."""

    format: WeightFormat  # as it is stored; the arithmetic's is that of the stage
    type = U8

    def stripe(
        self, arithmetic: Arithmetic, weights: StridedMatrix, first: Value
    ) -> TransposedStripe:
        packed = PackedMatrix(self.format, weights.start, weights.row_stride, weights.rows)
        return TransposedStripe(arithmetic, packed, first, weights.column_stride)

    def encode(self, x: StridedMatrix, encoded: EncodedRows, weights: StridedMatrix) -> None:
        v = x.start.builder
        with v.loop(x.rows) as row:
            encode_row(v, read_blocks(x.at(row, 0), x.columns), encoded.from_row(row))
