"""Rounding activations for a route.

An encoded row is its codes, padded with zeros to whole blocks, and then two floats for each
segment: its scale, and the sum of its codes, which offsets and zero codes are multiplied by.
Where there are no offsets, that sum is stored as the finished zero-point compensation.
Weights with a low-rank term add the row's projection. Where one scale serves a whole rotated row,
the rotated floats wait at the end until their largest is known.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import add
from typing import TypeVar

from bitlathe.formats.numbers import Float
from bitlathe.formats.panels import BLOCK
from bitlathe.formats.rotation import USUAL_RUN
from bitlathe.formats.routes import SMALLEST_ABSMAX
from bitlathe.jit.builder import Builder
from bitlathe.jit.scratch import ALIGNMENT
from bitlathe.jit.sizes import ceil_div
from bitlathe.jit.types import BF16, F32, I32
from bitlathe.jit.values import Index, Pointer, Value
from bitlathe.kernels.cpu.decode import PackedMatrix
from bitlathe.kernels.cpu.fetching import fetch_ahead
from bitlathe.kernels.cpu.products import Arithmetic
from bitlathe.kernels.cpu.refinements import (
    BlockReader,
    Chunk,
    column_scaled,
    permuted,
    project,
    rotated_chunks,
)

SCALE_AND_SUM = 2
_GROUPS_ABREAST = 4
Size = TypeVar("Size", int, Value)


def row_stride(arithmetic: Arithmetic, padded_columns: Size) -> Size:
    """Bytes for an encoded row: an odd number of cache lines, so rows fall in different sets."""
    scales_and_sums = (padded_columns // arithmetic.segment + 1) * SCALE_AND_SUM * F32.size
    size = padded_columns * arithmetic.product.activation.size + scales_and_sums
    size += arithmetic.weights.rank * F32.size
    if arithmetic.weights.is_refined and arithmetic.route.has_row_scale:
        size += padded_columns * F32.size
    if arithmetic.weights.permuted:
        size += padded_columns * F32.size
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
        """In the first row, as is `scale_and_sum`."""
        return self.start.view(self.arithmetic.product.activation) + column

    def scale_and_sum(self, column: Value) -> Pointer:
        segment = column >> self.arithmetic.segment.bit_length() - 1
        return self.codes(self.padded_columns).view(F32) + segment * SCALE_AND_SUM

    def projection(self) -> Pointer:
        return self.scale_and_sum(self.padded_columns) + SCALE_AND_SUM

    def unpermuted(self) -> Pointer:
        """For weights with a permutation: the row as it came, from which its inputs are picked."""
        return self.projection() + self.arithmetic.weights.rank

    def floats(self) -> Pointer:
        return self.unpermuted() + self.padded_columns * int(self.arithmetic.weights.permuted)


def read_blocks(row: Pointer, columns: Value) -> BlockReader:
    """Read a contiguous row of any float type, with zeros past its end."""

    def read(column: Value) -> Value:
        fetch_ahead(row + column, BLOCK)
        return (row + column).load(BLOCK, count=columns - column).to(F32)

    return read


def encode_row(
    v: Builder, read: BlockReader, row: EncodedRows, weights: PackedMatrix | None = None
) -> None:
    """`weights` is the matrix that the row will meet. Refined and static formats need it."""
    format, route = row.arithmetic.weights, row.arithmetic.route
    if format.is_refined:
        assert weights is not None
        with _refined(v, read, row, weights) as chunk:
            if not route.has_row_scale:
                _encode_groups(v, chunk.read, row, chunk.first, chunk.stop)
            else:
                with v.loop(chunk.first, chunk.stop, BLOCK) as column:
                    (row.floats() + column).store(chunk.read(column))
        if route.has_row_scale:
            _encode_whole(v, lambda column: (row.floats() + column).load(BLOCK), row, weights)
    elif route.has_row_scale:
        _encode_whole(v, read, row, weights)
    else:
        _encode_groups(v, read, row, v.index(0), row.padded_columns)


@contextmanager
def _refined(
    v: Builder, read: BlockReader, row: EncodedRows, weights: PackedMatrix
) -> Iterator[Chunk]:
    """Loop over the scaled and rotated row, in chunks of whole groups, and project each."""
    if weights.format.permuted:
        read = permuted(v, read, weights, row.unpermuted())

    def scaled(column: Value) -> Value:
        return column_scaled(weights, column, read(column))

    format, unit = weights.format, _GROUPS_ABREAST * (row.arithmetic.route.group or USUAL_RUN)
    with rotated_chunks(v, scaled, weights.columns, format.rotation, unit) as chunk:
        if format.rank:
            project(v, weights, chunk, row.projection())
        yield chunk


def _encode_whole(
    v: Builder, read: BlockReader, row: EncodedRows, weights: PackedMatrix | None
) -> None:
    largest, absmax = (
        row.arithmetic.route.largest,
        row_absmax(v, row, lambda column: [read(column)]),
    )
    assert largest is not None
    if row.arithmetic.weights.static:
        assert weights is not None
        fixed = _absmax(v, _magnitudes(weights.extra("input_range").load(2)))
        absmax, read = fixed + (absmax - absmax), _saturating(v, read, fixed)
    encode_to_absmax(v, read, row, absmax, largest)


def _encode_groups(
    v: Builder, read: BlockReader, row: EncodedRows, first: Value, stop: Value
) -> None:
    """With a scale for each of the route's groups, or as floats where it has none."""
    largest, group = row.arithmetic.route.largest, row.arithmetic.route.group or BLOCK
    if largest is not None and group > BLOCK:
        _encode_long_groups(v, read, row, first, stop)
        return
    with v.loop(first, stop, group) as start:
        block = read(start)
        if largest is None:
            values = block.to(BF16 if row.arithmetic.route.in_bfloat16 else F32)
            row.codes(start).store(values.to(row.arithmetic.product.activation))
        else:
            scales = _scales(_absmax(v, _magnitudes(block)), largest)
            encode_span(v, lambda _: block, row, start, *scales)


def _encode_long_groups(
    v: Builder, read: BlockReader, row: EncodedRows, first: Value, stop: Value
) -> None:
    """A scale takes a long chain of slow steps. Several overlap if they are found first."""
    largest, group = row.arithmetic.route.largest, row.arithmetic.route.group
    assert largest is not None
    assert group is not None
    scales = v.stack(F32, 2 * _GROUPS_ABREAST)
    with v.loop(first, stop, _GROUPS_ABREAST * group) as left:
        groups = v.minimum(ceil_div(stop - left, group), _GROUPS_ABREAST)

        def bounds(index: Value) -> tuple[Value, Value]:
            return left + index * group, v.minimum(left + (index + 1) * group, stop)

        with v.loop(groups) as index:
            absmax = _absmax_between(v, lambda at: [read(at)], *bounds(index))
            (scales + 2 * index).store(v.join(_scales(absmax, largest)))
        with v.loop(groups) as index, v.loop(*bounds(index), row.arithmetic.span) as column:
            encode_span(v, read, row, column, *(scales + 2 * index).load(2).split(1))


def row_absmax(v: Builder, row: EncodedRows, blocks: Callable[[Value], Sequence[Value]]) -> Value:
    """The largest magnitude among the blocks that each of the row's columns gives."""
    return _absmax_between(v, blocks, 0, row.padded_columns)


def _absmax_between(
    v: Builder, blocks: Callable[[Value], Sequence[Value]], first: Index, stop: Value
) -> Value:
    absmaxes = v.variable(v.constant(0, I32, BLOCK))
    with v.loop(first, stop, BLOCK) as column:
        for block in blocks(column):
            absmaxes.value = v.maximum(absmaxes.value, _magnitudes(block))
    return _absmax(v, absmaxes.value)


def encode_to_absmax(
    v: Builder, read: BlockReader, row: EncodedRows, absmax: Value, largest: float
) -> None:
    """With one scale for the row, under which `absmax` becomes `largest`."""
    scales = _scales(absmax, largest)
    with v.loop(0, row.padded_columns, row.arithmetic.span) as first:
        encode_span(v, read, row, first, *scales)


def _saturating(v: Builder, read: BlockReader, absmax: Value) -> BlockReader:
    return lambda column: v.minimum(v.maximum(read(column), -absmax), absmax)


def _magnitudes(values: Value) -> Value:
    """As integers, which order as the floats do but put NaN on top, so a maximum keeps it."""
    return abs(values).view(I32)


def _absmax(v: Builder, magnitudes: Value) -> Value:
    return v.maximum(SMALLEST_ABSMAX, v.reduce(magnitudes, v.maximum).view(F32))


def _scales(absmax: Value, largest: float) -> tuple[Value, Value]:
    """The factors from values to codes and back. The latter is NaN unless the absmax is finite."""
    return largest / absmax, absmax / largest + (absmax - absmax)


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
        fetch_ahead(row.codes(column), BLOCK)
        row.codes(column).store(stored if arithmetic.is_integer else stored * scale)
    if arithmetic.is_integer:
        for index, part in enumerate(sums.value.split(min(arithmetic.segment, BLOCK))):
            scale_and_sum = row.scale_and_sum(first + index * arithmetic.segment)
            scale_and_sum.store(scale)
            if arithmetic.needs_activation_sums:
                factor = 1 if arithmetic.weights.offset else -arithmetic.bias_code
                (scale_and_sum + 1).store((v.reduce(part, add) * factor).to(F32))
