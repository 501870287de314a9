"""Rounding activations for a route.

An encoded row is its codes, padded with zeros to whole blocks, then a *note* for each segment: the
scale, and the sum of the codes, which offsets and zero codes are multiplied by.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import add
from typing import TypeVar

from bitlathe.formats.panels import BLOCK
from bitlathe.formats.routes import SMALLEST_PEAK
from bitlathe.jit.builder import Builder
from bitlathe.jit.scratch import ALIGNMENT
from bitlathe.jit.types import F32, I32
from bitlathe.jit.values import Index, Pointer, Value
from bitlathe.kernels.cpu.products import Arithmetic

NOTE_FLOATS = 2
Size = TypeVar("Size", int, Value)
BlockReader = Callable[[Value], Value]  # from a column to the block of F32 values that starts there


def row_stride(arithmetic: Arithmetic, padded_columns: Size) -> Size:
    """Bytes for an encoded row: an odd number of cache lines, so rows fall in different sets."""
    notes = (padded_columns // arithmetic.segment + 1) * NOTE_FLOATS * F32.size
    size = padded_columns * arithmetic.product.activation.size + notes
    return ((size + (ALIGNMENT - 1)) & -ALIGNMENT) | ALIGNMENT


@dataclass(frozen=True)
class EncodedRows:
    arithmetic: Arithmetic
    start: Pointer  # U8
    padded_columns: Value

    def from_row(self, row: Index) -> "EncodedRows":
        start = self.start + row_stride(self.arithmetic, self.padded_columns) * row
        return EncodedRows(self.arithmetic, start, self.padded_columns)

    def codes(self, column: Index) -> Pointer:
        """In the first row, as is `note`."""
        return self.start.view(self.arithmetic.product.activation) + column

    def note(self, column: Value) -> Pointer:
        segment = column >> self.arithmetic.segment.bit_length() - 1
        return self.codes(self.padded_columns).view(F32) + segment * NOTE_FLOATS


def read_blocks(row: Pointer, columns: Value) -> BlockReader:
    """Read a contiguous row of any float type, with zeros past its end."""
    return lambda column: (row + column).load(BLOCK, count=columns - column).to(F32)


def encode_row(v: Builder, read: BlockReader, row: EncodedRows) -> None:
    arithmetic, columns = row.arithmetic, row.padded_columns
    limit, group = arithmetic.route.limit, arithmetic.route.group
    if limit is None:
        with v.loop(0, columns, BLOCK) as column:
            row.codes(column).store(read(column))
    elif group is None:
        peaks = v.variable(v.constant(0, I32, BLOCK))
        with v.loop(0, columns, BLOCK) as column:
            peaks.value = v.maximum(peaks.value, _magnitudes(read(column)))
        scales = _scales(v, peaks.value, limit)
        with v.loop(0, columns, arithmetic.span) as first:
            _encode_span(v, read, row, first, *scales)
    else:
        assert group == arithmetic.span == BLOCK
        with v.loop(0, columns, BLOCK) as first:
            block = read(first)
            _encode_span(v, lambda _: block, row, first, *_scales(v, _magnitudes(block), limit))


def _magnitudes(values: Value) -> Value:
    """As integers, which order as the floats do but put NaN on top, so a maximum keeps it."""
    return abs(values).view(I32)


def _scales(v: Builder, magnitudes: Value, limit: int) -> tuple[Value, Value]:
    """The factors from values to codes and back. The latter is NaN unless all are finite."""
    peak = v.maximum(SMALLEST_PEAK, v.reduce(magnitudes, v.maximum).view(F32))
    return limit / peak, peak / limit + (peak - peak)


def _encode_span(
    v: Builder, read: BlockReader, row: EncodedRows, first: Value, inverse: Value, scale: Value
) -> None:
    arithmetic = row.arithmetic
    sums = v.variable(v.constant(0, I32, BLOCK))
    with v.loop(first, v.minimum(first + arithmetic.span, row.padded_columns), BLOCK) as column:
        codes = v.nearest_integer(read(column) * inverse)
        sums.value += codes
        stored = codes.to(arithmetic.product.activation)
        row.codes(column).store(stored if arithmetic.is_integer else stored * scale)
    if arithmetic.is_integer:
        for index, part in enumerate(sums.value.split(min(arithmetic.segment, BLOCK))):
            note = row.note(first + index * arithmetic.segment)
            note.store(scale)
            if arithmetic.needs_activation_sums:
                (note + 1).store(v.reduce(part, add).to(F32))
