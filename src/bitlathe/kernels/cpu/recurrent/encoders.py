"""Two ways to round a recurrent layer's rows that a linear layer lacks."""

from operator import add

from bitlathe.formats.panels import BLOCK
from bitlathe.jit.math.pieces import ROUNDER, clamp
from bitlathe.jit.types import F32, I32
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.activations import (
    EncodedRows,
    encode_span,
    encode_to_absmax,
    read_blocks,
    row_absmax,
)
from bitlathe.kernels.cpu.products.bytes import UnsignedBytes
from bitlathe.kernels.problems.recurrent import MIDDLE_CODE, TOP_CODE


class PairedBytes(UnsignedBytes):
    """The same sums by three instructions of plain x86, for rows from `_encode_paired`."""

    name, primitive = "paired_bytes", "dot4_paired"


PAIRED_BYTES = PairedBytes()


def unsigned_codes(values: Value, grid: Pointer) -> Value:
    """`clamp(round(values * scale + shift), 0, 255)`, ties to even, as F32. NaN stays NaN."""
    steps = clamp(values * grid.load() + (grid + 1).load(), 0.0, float(TOP_CODE))
    return steps + ROUNDER[F32] - ROUNDER[F32]


def on_grid(values: Value, grid: Pointer) -> Value:
    """What the u8 codes of these values stand for."""
    return (unsigned_codes(values, grid) - (grid + 1).load()) / grid.load()


def _encode_unsigned(source: Pointer, columns: Value, grid: Pointer, row: EncodedRows) -> None:
    """Codes go in less 128, as signed bytes. That and the shift are folded into the bias.

    The sums stay exact with -128: every product's capacity is rounded down to a power of two, and
    that many columns of `128 * top code` still fit.
    """
    v, read = source.builder, read_blocks(source, columns)
    faults = v.variable(v.constant(0, F32, BLOCK))
    with v.loop(0, row.padded_columns, BLOCK) as column:
        block = read(column)
        faults.value += block - block
    scale = 1.0 / grid.load() + v.reduce(faults.value, add)  # NaN unless the row is finite

    def codes(column: Value) -> Value:
        left = v.minimum(columns - column, BLOCK).to(I32)
        inside = v.constant(range(BLOCK), I32) < left
        return v.select(inside, unsigned_codes(read(column), grid) - float(MIDDLE_CODE), 0.0)

    with v.loop(0, row.padded_columns, row.arithmetic.span) as first:
        encode_span(v, codes, row, first, v.constant(1, F32), scale)


def _encode_paired(source: Pointer, columns: Value, grid: Pointer, row: EncodedRows) -> None:
    """Scale so that each value, and each aligned pair's sum, is within +-127.

    Rounding adds at most 1 to a pair. Against weights of 0 to 255, two codes of one sign then give
    at most 255 * 128 = 32640, and two of opposite signs less: a pair of products fits 16 bits.
    """
    v, read = source.builder, read_blocks(source, columns)

    def values_and_pairs(column: Value) -> list[Value]:
        block = read(column)
        return [block, block + block.shuffle(lane ^ 1 for lane in range(BLOCK))]

    encode_to_absmax(v, read, row, row_absmax(v, row, values_and_pairs), 127.0)


ENCODERS = {"u8": _encode_unsigned, "paired int8": _encode_paired}
