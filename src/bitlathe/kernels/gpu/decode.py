# mypy: allow-untyped-decorators
"""Packed weights to registers, for any format. `formats/panels.py` draws the layout.

Memory is read only as 32-bit words, each the quad of one row, and planes are merged four codes at
a time. A *matrix* is the tuple (buffer, where its scaling starts, where its extras start, padded
rows, `_WHOLE`), and `W` is its `Coding`.
"""

import triton
import triton.language as tl
from torch import Tensor

from bitlathe.formats import codebook, panels

PANEL = tl.constexpr(panels.PANEL)
BLOCK = tl.constexpr(panels.BLOCK)
QUAD = tl.constexpr(panels.QUAD)
QUADS = tl.constexpr(panels.QUADS)
RAMPS = tl.constexpr(codebook.RAMPS)
EACH_BYTE = tl.constexpr(0x01010101)

# The bits of 2.0**23. An instruction has room for one constant, so only as an argument does this
# share a single `lop3` with the mask in `integer_at`.
_WHOLE = 150 << 23

Matrix = tuple[Tensor, int, int, int, int]


def matrix_of(layout: panels.Panels, buffer: Tensor) -> Matrix:
    return buffer, layout.code_bytes, layout.extras_start, layout.panels * panels.PANEL, _WHOLE


@triton.jit
def nearest_integer(values: tl.tensor) -> tl.tensor:
    """Ties to even, for values under 2**22."""
    return values + 12582912.0 - 12582912.0


@triton.jit
def first_words(matrix: tl.tuple, rows: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """Where each row's lane starts. The next line is `PANEL` words on."""
    panel = (rows // PANEL).to(tl.int64) * (W.blocks * W.bits * PANEL)
    return matrix[0].to(tl.pointer_type(tl.uint32)) + panel + rows % PANEL


@triton.jit
def first_scales(matrix: tl.tuple, rows: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """Where each row's scaling starts. The next part is `PANEL` numbers on."""
    panel = (rows // PANEL).to(tl.int64) * (W.records * W.parts * PANEL)
    return (matrix[0] + matrix[1]).to(tl.pointer_type(W.part_type)) + panel + rows % PANEL


@triton.jit
def record_at(scaling: tl.tensor, columns: tl.tensor, W: tl.constexpr) -> tl.tensor:
    return scaling + (columns // (W.group * W.block_groups)).to(tl.int64) * (W.parts * PANEL)


@triton.jit
def scaling_at(
    scaling: tl.tensor, columns: tl.tensor, readable: tl.tensor, W: tl.constexpr
) -> tl.tuple:
    """These columns' scales and offsets in float32. Without offsets the second means nothing."""
    record = record_at(scaling, columns, W)
    if W.block_kind == "":
        scales = _float(record, readable, W)
        offsets = _float(record + PANEL, readable, W) if W.offset else scales
    else:  # as `formats/scale_blocks.py` draws it
        index = columns // W.group % W.block_groups
        slots = record + index * W.field_bits // 16 * PANEL
        low, high = tl.load(slots, readable, 0), tl.load(slots + PANEL, readable, 0)
        field = (low.to(tl.int32) & 0xFFFF | high.to(tl.int32) << 16) >> index * W.field_bits % 16
        first = _low_bits(field, W.integer_bits) - W.bias
        floats = record + W.first_float * PANEL
        if W.block_kind == "zero_points":
            scales = _float(floats + index * PANEL, readable, W)
            offsets = -scales * first
        elif W.block_kind == "minifloats":
            low, high = tl.load(floats, readable, 0), tl.load(floats + PANEL, readable, 0)
            unit = (low.to(tl.int32) & 0xFFFF | high.to(tl.int32) << 16).to(
                tl.float32, bitcast=True
            )
            half = ((field & 0x7F) << 7).to(tl.int16).to(tl.float16, bitcast=True)
            scales = unit * (half.to(tl.float32) * 256.0)
            offsets = scales
        else:
            scales = _float(floats, readable, W) * first
            second = _low_bits(field >> W.integer_bits, W.integer_bits)
            offsets = _float(floats + PANEL, readable, W) * second if W.offset else scales
    return scales, offsets


@triton.jit
def _low_bits(field: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """As a float32, by way of the fraction of 2**23, since a conversion instruction is slow."""
    return (field & (1 << BITS) - 1 | 150 << 23).to(tl.float32, bitcast=True) - 8388608.0


@triton.jit
def _float(parts: tl.tensor, readable: tl.tensor, W: tl.constexpr) -> tl.tensor:
    values = tl.load(parts.to(tl.pointer_type(W.scale_type)), readable, 0.0)
    if W.scale_type == tl.uint8:  # a float32's exponent field, except that 0 means 2**-127
        floats = tl.maximum(values.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        floats = values.to(tl.float32)
    return floats


@triton.jit
def integer_at(
    words: tl.tensor, LOW: tl.constexpr, BITS: tl.constexpr, matrix: tl.tuple, W: tl.constexpr
) -> tl.tensor:
    """The level of a bit field, with no conversion instruction, which runs at an eighth the rate.

    The field stays in place, as the fraction of a float in which its lowest bit is worth one.
    """
    drop: tl.constexpr = 9 if LOW + BITS > 23 else 0  # one shift serves all the high fields
    low: tl.constexpr = LOW - drop
    floats = words >> drop & ((1 << BITS) - 1 << low) | (matrix[4] - (low << 23)).to(tl.uint32)
    return floats.to(tl.float32, bitcast=True) - ((1 << 23 - low) + W.zero_code)


@triton.jit
def _table(matrix: tl.tuple, W: tl.constexpr) -> tl.tensor:
    """Every code's level, from the format's own entries or the matrix's codebook."""
    codes = tl.arange(0, 1 << W.bits)
    if W.kind == "table":
        table = tl.zeros(codes.shape, tl.float32)
        for code in tl.static_range(1 << W.bits):
            table = tl.where(codes == code, W.entries[code], table)
    else:
        ramps = (matrix[0] + matrix[2]).to(tl.pointer_type(tl.int16)) + (codes >> W.step_bits)
        steps = codes & (1 << W.step_bits) - 1
        table = (tl.load(ramps) + tl.load(ramps + RAMPS) * steps).to(tl.float32)
    return table


@triton.jit
def levels_of(
    codes: tl.tensor, matrix: tl.tuple, scaling: tl.tensor, inside: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    """In float32. `scaling` points at each code's group, and may be read where `inside`."""
    if W.kind == "integer":
        levels = integer_at(codes, 0, W.bits, matrix, W)
    elif W.kind == "float":  # a subnormal code makes a subnormal float32, which is no slower
        fields = (codes & (1 << W.magnitude_bits) - 1) << 23 - W.fraction
        signs = codes >> W.magnitude_bits << 31
        levels = (fields | signs).to(tl.float32, bitcast=True) * W.rebias
    elif W.kind == "group":
        levels = tl.load(scaling + codes.to(tl.int32) * PANEL, inside, 0.0).to(tl.float32)
    else:
        levels = tl.gather(_table(matrix, W), tl.ravel(codes).to(tl.int32), 0).reshape(codes.shape)
    if W.unit != 0:
        levels = nearest_integer(levels * (1 / W.unit)) * W.unit
    return levels


@triton.jit
def _quads(
    lanes: tl.tensor,
    inside: tl.tensor,
    first: tl.tensor,
    BLOCKS: tl.constexpr,
    BYTE: tl.constexpr,
    W: tl.constexpr,
) -> tl.tensor:
    """One byte of each code, four to a word, for `BLOCKS` blocks. `lanes` is at block `first`."""
    quads = tl.zeros((lanes.shape[0], BLOCKS * QUADS), tl.uint32)
    for plane in tl.static_range(len(W.plane_lows)):
        if W.plane_lows[plane] // 8 == BYTE:
            lines = tl.arange(0, BLOCKS * W.plane_widths[plane])[None, :]
            blocks = lines // W.plane_widths[plane]
            place = blocks * W.bits + W.plane_lows[plane] + lines % W.plane_widths[plane]
            words = tl.load(lanes + place * PANEL, _within(inside, first + blocks, BLOCKS, W), 0)
            for halving in tl.static_range(3):
                if 4 >> halving >= W.plane_widths[plane]:
                    words = tl.interleave(words, words >> (4 >> halving))
            words &= ((1 << W.plane_widths[plane]) - 1) * EACH_BYTE
            quads |= words << W.plane_lows[plane] % 8
    return quads


@triton.jit
def _within(
    inside: tl.tensor, blocks: tl.tensor, BLOCKS: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    return inside & (blocks < W.blocks) if W.blocks % BLOCKS else inside


@triton.jit
def _in_order(
    first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor
) -> tl.tensor:
    return tl.interleave(tl.interleave(first, third), tl.interleave(second, fourth))


@triton.jit
def _bytes(quads: tl.tensor) -> tl.tensor:
    return _in_order(quads, quads >> 8, quads >> 16, quads >> 24) & 0xFF


@triton.jit
def _repeated(values: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    """Each column several times over."""
    wide = values[:, :, None].broadcast_to(values.shape[0], values.shape[1], TIMES)
    return wide.reshape(values.shape[0], values.shape[1] * TIMES)


@triton.jit
def decode_tile(
    matrix: tl.tuple,
    rows: tl.tensor,
    inside: tl.tensor,
    first: tl.tensor,
    BLOCKS: tl.constexpr,
    W: tl.constexpr,
) -> tl.tensor:
    """`[rows, BLOCKS * BLOCK]` operands from block `first` on. What is not `inside` is finite."""
    rows, inside = rows[:, None], inside[:, None]
    lanes = first_words(matrix, rows, W) + first.to(tl.int64) * (W.bits * PANEL)
    quads = _quads(lanes, inside, first, BLOCKS, 0, W)
    if W.operand == tl.int8:  # centred; the carry stays inside each byte
        centred = (quads + (128 - (1 << W.bits - 1)) * EACH_BYTE) ^ (128 * EACH_BYTE)
        tile = _bytes(centred).to(tl.int8)
    elif W.verbatim and W.bits == 8:
        tile = _bytes(quads).to(tl.uint8).to(W.operand, bitcast=True)
    else:
        scaling = first_scales(matrix, rows, W)
        if W.kind == "integer" and W.bits <= 8:
            levels = _in_order(
                integer_at(quads, 0, W.bits, matrix, W),
                integer_at(quads, 8, W.bits, matrix, W),
                integer_at(quads, 16, W.bits, matrix, W),
                integer_at(quads, 24, W.bits, matrix, W),
            )
        else:
            codes = _bytes(quads)
            if W.bits > 8:
                codes |= _bytes(_quads(lanes, inside, first, BLOCKS, 1, W)) << 8
            columns, readable = _runs(inside, first, BLOCKS, 1, W)
            levels = levels_of(codes, matrix, record_at(scaling, columns, W), readable, W)
        if W.scaled and W.kind != "group":
            starts, present = _runs(inside, first, BLOCKS, W.run, W)
            scales, offsets = scaling_at(scaling, starts, present, W)
            if W.offset:
                levels = levels * _repeated(scales, W.run) + _repeated(offsets, W.run)
            else:
                levels *= _repeated(scales, W.run)
        tile = levels.to(W.operand)
    return tile


@triton.jit
def _runs(
    inside: tl.tensor,
    first: tl.tensor,
    BLOCKS: tl.constexpr,
    RUN: tl.constexpr,
    W: tl.constexpr,
) -> tl.tuple:
    """The first column of each run in a tile, and where its scaling may be read."""
    columns = first * BLOCK + tl.arange(0, BLOCKS * BLOCK // RUN)[None, :] * RUN
    readable = _within(inside, columns // BLOCK, BLOCKS, W)
    return columns, readable
