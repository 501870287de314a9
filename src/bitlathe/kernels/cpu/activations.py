"""Rounding activations for a route.

An encoded row is its codes, padded with zeros to whole blocks, then a *note* for each segment: the
scale, and the sum of the codes, which offsets and zero codes are multiplied by. For
weights with a rotation or a low-rank term there follow the row's projection and its rotated floats.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import add
from typing import TypeVar

from bitlathe.formats.numbers import Float
from bitlathe.formats.panels import BLOCK
from bitlathe.formats.routes import SMALLEST_PEAK
from bitlathe.jit.builder import Builder
from bitlathe.jit.scratch import ALIGNMENT
from bitlathe.jit.types import BF16, F32, I32
from bitlathe.jit.values import Index, Pointer, Value
from bitlathe.kernels.cpu.decode import PackedMatrix
from bitlathe.kernels.cpu.products import Arithmetic
from bitlathe.kernels.cpu.refinements import project, rotate, rotated_span

NOTE_FLOATS = 2
Size = TypeVar("Size", int, Value)
BlockReader = Callable[[Value], Value]  # from a column to the block of F32 values that starts there


def row_stride(arithmetic: Arithmetic, padded_columns: Size) -> Size:
    """Bytes for an encoded row: an odd number of cache lines, so rows fall in different sets."""
    notes = (padded_columns // arithmetic.segment + 1) * NOTE_FLOATS * F32.size
    size = padded_columns * arithmetic.product.activation.size + notes
    if arithmetic.weights.is_refined:
        size += (padded_columns + arithmetic.weights.rank) * F32.size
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

    def projection(self) -> Pointer:
        return self.note(self.padded_columns) + NOTE_FLOATS


def read_blocks(row: Pointer, columns: Value) -> BlockReader:
    """Read a contiguous row of any float type, with zeros past its end."""
    return lambda column: (row + column).load(BLOCK, count=columns - column).to(F32)


def encode_row(
    v: Builder, read: BlockReader, row: EncodedRows, weights: PackedMatrix | None = None
) -> None:
    """`weights` is the matrix that the row will meet. Refined and static formats need it."""
    arithmetic, columns = row.arithmetic, row.padded_columns
    largest, group = arithmetic.route.largest, arithmetic.route.group
    if arithmetic.weights.is_refined:
        assert weights is not None
        read = _refine(v, read, row, weights)
    if largest is None:
        with v.loop(0, columns, BLOCK) as column:
            values = read(column).to(BF16 if arithmetic.route.in_bfloat16 else F32)
            row.codes(column).store(values.to(arithmetic.product.activation))
    elif group is None:
        peak = row_peak(v, row, lambda column: [read(column)])
        if arithmetic.weights.static:
            assert weights is not None
            fixed = _peak(v, _magnitudes(weights.extra("input_range").load(2)))
            peak, read = fixed + (peak - peak), _saturating(v, read, fixed)
        encode_to_peak(v, read, row, peak, largest)
    else:
        assert group == arithmetic.span == BLOCK
        with v.loop(0, columns, BLOCK) as first:
            block = read(first)
            scales = _scales(_peak(v, _magnitudes(block)), largest)
            encode_span(v, lambda _: block, row, first, *scales)


def row_peak(v: Builder, row: EncodedRows, blocks: Callable[[Value], Sequence[Value]]) -> Value:
    """The largest magnitude among the blocks that each of the row's columns gives."""
    peaks = v.variable(v.constant(0, I32, BLOCK))
    with v.loop(0, row.padded_columns, BLOCK) as column:
        for block in blocks(column):
            peaks.value = v.maximum(peaks.value, _magnitudes(block))
    return _peak(v, peaks.value)


def encode_to_peak(
    v: Builder, read: BlockReader, row: EncodedRows, peak: Value, largest: float
) -> None:
    """With one scale for the row, under which `peak` becomes `largest`."""
    scales = _scales(peak, largest)
    with v.loop(0, row.padded_columns, row.arithmetic.span) as first:
        encode_span(v, read, row, first, *scales)


def _refine(v: Builder, read: BlockReader, row: EncodedRows, weights: PackedMatrix) -> BlockReader:
    """Rotate the row and project it. Returns a reader of the rotated row."""
    format = weights.format
    floats = row.projection() + format.rank
    with v.loop(0, row.padded_columns, BLOCK) as column:
        (floats + column).store(read(column))
    if format.rotation:
        with v.loop(0, row.padded_columns, rotated_span(format.rotation)) as column:
            rotate(v, format.rotation, floats + column)
    if format.rank:
        project(v, weights, floats, row.projection())
    return lambda column: (floats + column).load(BLOCK)


def _saturating(v: Builder, read: BlockReader, peak: Value) -> BlockReader:
    return lambda column: v.minimum(v.maximum(read(column), -peak), peak)


def _magnitudes(values: Value) -> Value:
    """As integers, which order as the floats do but put NaN on top, so a maximum keeps it."""
    return abs(values).view(I32)


def _peak(v: Builder, magnitudes: Value) -> Value:
    return v.maximum(SMALLEST_PEAK, v.reduce(magnitudes, v.maximum).view(F32))


def _scales(peak: Value, largest: float) -> tuple[Value, Value]:
    """The factors from values to codes and back. The latter is NaN unless the peak is finite."""
    return largest / peak, peak / largest + (peak - peak)


def _nearest_float(v: Builder, values: Value, number: Float) -> Value:
    """As `Float.round`, for values within its range."""
    binade = v.maximum((values.view(I32) & 0x7F800000).view(F32), number.smallest_normal)
    rounder = binade * (1.5 * (1 << 23 - number.fraction))
    return values + rounder - rounder


def encode_span(
    v: Builder, read: BlockReader, row: EncodedRows, first: Value, inverse: Value, scale: Value
) -> None:
    floats = row.arithmetic.route.floats

    def rounded(column: Value) -> Value:
        scaled = read(column) * inverse
        return v.nearest_integer(scaled) if floats is None else _nearest_float(v, scaled, floats)

    store_span(v, rounded, row, first, scale)


def store_span(v: Builder, read: BlockReader, row: EncodedRows, first: Value, scale: Value) -> None:
    """`read` gives codes."""
    arithmetic = row.arithmetic
    sums = v.variable(v.constant(0, I32, BLOCK))
    with v.loop(first, v.minimum(first + arithmetic.span, row.padded_columns), BLOCK) as column:
        codes = read(column)
        if arithmetic.needs_activation_sums:
            sums.value += codes.to(I32)
        stored = codes.to(arithmetic.product.activation)
        row.codes(column).store(stored if arithmetic.is_integer else stored * scale)
    if arithmetic.is_integer:
        for index, part in enumerate(sums.value.split(min(arithmetic.segment, BLOCK))):
            note = row.note(first + index * arithmetic.segment)
            note.store(scale)
            if arithmetic.needs_activation_sums:
                (note + 1).store(v.reduce(part, add).to(F32))
