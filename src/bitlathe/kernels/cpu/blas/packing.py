"""Packing: from a matrix with any strides to the order and type that the register tile reads.

Both operands are seen as *lines* (rows of A, columns of B) along the summed axis. A *step* is the
32 bits of a line that one instruction consumes. The unit of work is a *square* of as many lines
and steps as a register has lanes, held in as many registers: one for each line, or one for each
step. It is read whichever way memory is contiguous, and transposed if the tile wants the other.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bitlathe.jit.builder import Builder
from bitlathe.jit.shuffles import interleaved, transposed
from bitlathe.jit.types import U8, U32, Type
from bitlathe.jit.values import Index, Pointer, Value

UNSIGNED_BIAS = 128  # what packing adds to I8 for a product that takes U8


@dataclass(frozen=True)
class Matrix:
    """The part of a matrix from `start` on. Past its last row and column it reads as zeros."""

    start: Pointer
    rows: Value
    columns: Value
    row_stride: Value
    column_stride: Value

    def at(self, row: Index, column: Index) -> Pointer:
        return self.start + self.row_stride * row + self.column_stride * column

    def from_corner(self, row: Index, column: Index) -> "Matrix":
        rest = self.rows - row, self.columns - column
        return Matrix(self.at(row, column), *rest, self.row_stride, self.column_stride)

    def transposed(self) -> "Matrix":
        return Matrix(self.start, self.columns, self.rows, self.column_stride, self.row_stride)

    def load(self, height: int, width: int) -> list[Value]:
        """The top left corner, a vector for each row. Edges and odd strides go by the stack."""
        v, type = self.start.builder, self.start.type
        buffer = v.stack(type, height * width)
        direct = self.column_stride.equals(1) & (self.rows >= height) & (self.columns >= width)
        with v.when(~direct):
            buffer.store(v.constant(0, type, height * width))
            with (
                v.loop(v.minimum(self.rows, height)) as row,
                v.loop(v.minimum(self.columns, width)) as column,
            ):
                (buffer + row * width + column).store(self.at(row, column).load())
        start = v.pointer(v.select(direct, self.start.address, buffer.address), type)
        stride = v.select(direct, self.row_stride, width)
        return [(start + stride * row).load(width) for row in range(height)]

    def store_row(self, values: Value) -> None:
        """Into the first row, as far as it goes."""
        v = self.start.builder
        direct = self.column_stride.equals(1) & (self.columns >= values.lanes)
        with v.when(direct):
            self.start.store(values)
        with v.when(~direct):
            buffer = v.stack(values.type, values.lanes)
            buffer.store(values)
            with v.loop(v.minimum(self.columns, values.lanes)) as column:
                self.at(0, column).store((buffer + column).load())


@dataclass(frozen=True)
class Packer:
    v: Builder
    type: Type  # of the packed elements
    by_line: bool  # whether `store` takes a register for each line, rather than for each step
    store: Callable[[Value, Value, Sequence[Value]], None]  # (first line, first step, square)

    def pack(self, source: Matrix, lines: Value, steps: Value) -> None:
        """The rows of `source` are the lines. Both counts are rounded up to whole squares."""
        v, side, depth = self.v, self.v.lanes(), 32 // self.type.bits
        lines_are_contiguous = source.column_stride.equals(1)
        with (
            v.when(lines_are_contiguous),
            v.loop(0, lines, side) as line,
            v.loop(0, steps, side) as step,
        ):
            corner = source.from_corner(line, step * depth)
            _prefetch_below(corner, side, step // side)
            square = [self._converted(row).view(U32) for row in corner.load(side, side * depth)]
            self.store(line, step, square if self.by_line else transposed(square))
        with (
            v.when(~lines_are_contiguous),
            v.loop(0, steps, side) as step,
            v.loop(0, lines, side) as line,
        ):
            corner = source.from_corner(line, step * depth).transposed()
            _prefetch_below(corner, side * depth, line // side)
            rows = corner.load(side * depth, side)
            square = [
                self._converted(interleaved(rows[first : first + depth])).view(U32)
                for first in range(0, len(rows), depth)
            ]
            self.store(line, step, transposed(square) if self.by_line else square)

    def _converted(self, elements: Value) -> Value:
        converted = elements.to(self.type)
        return converted + UNSIGNED_BIAS if self.type == U8 else converted


def _prefetch_below(corner: Matrix, height: int, count: Value) -> None:
    """Rows are too short for the hardware to follow. Four squares fetch the one below them."""
    share = height // 4
    first = corner.at((count & 3) * share + height, 0)
    for row in range(share):
        (first + corner.row_stride * row).prefetch(level=2)
