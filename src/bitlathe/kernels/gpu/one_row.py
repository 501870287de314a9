# mypy: allow-untyped-decorators
"""One row of floats times packed weights, where only memory should set the pace.

A program takes one panel. A thread takes four of its rows and whole blocks, so it reads 16 bytes
at a time, scales once for each run, and meets no other thread before the final sum. Later blocks
are copied to shared memory meanwhile: left alone, the compiler would issue each load just in time.
"""

import triton
import triton.language as tl

from bitlathe.kernels.gpu.decode import (
    BLOCK,
    EACH_BYTE,
    PANEL,
    QUAD,
    QUADS,
    first_scales,
    first_words,
    integer_at,
    levels_of,
    record_at,
    scaling_at,
)


@triton.jit
def _line(lines: tl.tensor, inside: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """The compiler loads each line once, however often it is asked for."""
    return tl.load(lines + INDEX * PANEL, inside, 0)


@triton.jit
def _quad(
    lines: tl.tensor, inside: tl.tensor, INDEX: tl.constexpr, BYTE: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    """One byte of each of a quad's codes."""
    quad = tl.zeros(lines.shape, tl.uint32)
    for plane in tl.static_range(len(W.plane_lows)):
        if W.plane_lows[plane] // 8 == BYTE:
            words = _line(lines, inside, W.plane_lows[plane] + INDEX * W.plane_widths[plane] // 8)
            words >>= INDEX * W.plane_widths[plane] % 8
            words &= ((1 << W.plane_widths[plane]) - 1) * EACH_BYTE
            quad |= words << W.plane_lows[plane] % 8
    return quad


@triton.jit
def _input(block: tl.tensor, inside: tl.tensor, COLUMN: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    """A column of each block of the row, cut from a 64-bit word that its neighbours share."""
    width: tl.constexpr = W.operand.primitive_bitwidth
    word = tl.load(block + COLUMN * width // 64, inside, 0) >> COLUMN * width % 64
    bits = word.to(tl.uint32 if width == 32 else tl.uint16)
    return bits.to(W.operand, bitcast=True).to(tl.float32)


@triton.jit
def one_row(
    x: tl.tensor,
    matrix: tl.tuple,
    ends: tl.tuple,
    W: tl.constexpr,
    BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`ends` is as in `matmul.py`, for the whole matrix."""
    _, bias, out, _, _, outputs = ends
    n = tl.program_id(0) * PANEL + tl.arange(0, PANEL)
    lanes, scaling = first_words(matrix, n[None, :], W), first_scales(matrix, n[None, :], W)
    x = x.to(tl.pointer_type(tl.uint64))
    totals = tl.zeros((BLOCKS, PANEL), tl.float32)
    for first in tl.range(0, W.blocks, BLOCKS, num_stages=STAGES):
        blocks = first + tl.arange(0, BLOCKS)[:, None]
        inside = blocks < W.blocks if W.blocks % BLOCKS else tl.full((BLOCKS, 1), 1, tl.int1)
        lines = lanes + blocks.to(tl.int64) * (W.bits * PANEL)
        inputs = x + blocks * (BLOCK * W.operand.primitive_bitwidth // 64)
        sums, input_sums = tl.zeros((BLOCKS, PANEL), tl.float32), tl.zeros((BLOCKS, 1), tl.float32)
        for index in tl.static_range(QUADS):
            low, high = _quad(lines, inside, index, 0, W), _quad(lines, inside, index, 1, W)
            for byte in tl.static_range(QUAD):
                run = blocks * BLOCK + (index * QUAD + byte) // W.run * W.run
                group = record_at(scaling, run, W)
                if W.kind == "integer" and 8 % W.bits == 0:  # one plane: no need to merge
                    words = _line(lines, inside, index * W.bits // 8)
                    levels = integer_at(words, 8 * byte + index * W.bits % 8, W.bits, matrix, W)
                elif W.kind == "integer" and W.bits < 8:
                    levels = integer_at(low, 8 * byte, W.bits, matrix, W)
                else:
                    codes = (low >> 8 * byte & 0xFF) | (high >> 8 * byte & 0xFF) << 8
                    levels = levels_of(codes, matrix, group, inside, W)
                value = _input(inputs, inside, index * QUAD + byte, W)
                sums += levels * value
                input_sums += value
                if (index * QUAD + byte + 1) % W.run == 0:
                    if W.kind == "group":
                        totals += sums
                    else:
                        scales, offsets = scaling_at(scaling, run, inside, W)
                        totals += sums * scales
                        if W.offset:
                            totals += input_sums * offsets
                    sums, input_sums = tl.zeros_like(sums), tl.zeros_like(input_sums)
    results = tl.sum(totals, 0)
    if bias is not None:
        results += tl.load(bias + n, n < outputs, 0.0).to(tl.float32)
    tl.store(out + n, results, n < outputs)
