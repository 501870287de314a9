"""How work is cut up for a card. These are rules, not searches: a call never times anything."""

from functools import cache
from itertools import chain
from typing import NamedTuple

import torch
from triton import cdiv, next_power_of_2

from bitlathe.dispatch import cuda
from bitlathe.formats.panels import BLOCK, PANEL
from bitlathe.kernels.gpu.coding import Coding

# Past this many rows, decoding the weights once to memory costs less than once for each tile.
MOST_FUSED_ROWS = 256
SLAB_BYTES = 128 << 20
EXACT_BLOCKS = 2**31 // (127 * 128) // BLOCK  # of int8 products that int32 can sum
_PIPELINE_BYTES = 80 << 10  # the smallest cards have 99 KB of shared memory
_SHORTEST_SHARE = 4  # steps; fewer would not fill the pipeline


class Tile(NamedTuple):
    outputs: int
    rows: int
    blocks: int  # in one step of the sum
    warps: int
    stages: int


@cache
def processors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


@cache
def is_hopper(device: torch.device) -> bool:
    """Later cards are not: some have less than half its shared memory."""
    return cuda.capability_of(device) == cuda.HOPPER


def is_staged(rows: int, outputs: int, blocks: int) -> bool:
    """Whether to decode the weights to memory first.

    A few outputs are no work to decode. And with one, Triton turns the whole tile of sums round in
    shared memory to store it, for which the staged kernel leaves no room.
    """
    return rows > MOST_FUSED_ROWS and outputs >= PANEL and blocks <= EXACT_BLOCKS


def _steps_that_fit(coding: Coding, outputs: int, rows: int, blocks: int) -> int:
    """In shared memory, with all that a step loads."""
    looked_up = 8 * BLOCK * (coding.kind == "group")
    parts = 1 + coding.offset + 2 * bool(coding.block_kind)
    scaling = BLOCK // coding.run * parts * coding.part_type.primitive_bitwidth // 8
    weights = outputs * (BLOCK * coding.bits // 8 + scaling + looked_up)
    step = blocks * (weights + rows * BLOCK * coding.operand.primitive_bitwidth // 8)
    return int(_PIPELINE_BYTES // step)


@cache
def fused_tile(coding: Coding, rows: int) -> Tile:
    height, width = max(16, next_power_of_2(rows)), coding.operand.primitive_bitwidth
    if width == 32:
        shape, warps = (64, min(height, 32), 1), 4
    elif height <= 32:
        shape, warps = (64, height, 4 if coding.bits <= 8 else 2), 4
    else:
        shape, warps = (128, min(height, 128), 32 // width), 8
    return Tile(*shape, warps, max(1, min(_steps_that_fit(coding, *shape), 4)))


@cache
def one_row_tile(coding: Coding, panels: int, processors: int) -> Tile:
    """A warp takes 8 blocks. Few panels get more warps each, to keep enough loads in flight."""
    warps = 8 if panels < 4 * processors and coding.bits <= 8 else 4
    warps = min(warps, next_power_of_2(cdiv(coding.blocks, 8)))
    shape = PANEL, 1, 8 * warps
    return Tile(*shape, warps, min(1 + _steps_that_fit(coding, *shape), 3))  # one is in registers


def staged_tile(operand: torch.dtype, device: torch.device) -> Tile:
    if is_hopper(device):
        rows = 128 if operand == torch.float8_e4m3fn else 256  # promotion doubles fp8's sums
        return Tile(128, rows, 4 // operand.itemsize, 8, 4)
    return Tile(128, 128, 2 // operand.itemsize, 8, 4)


@cache
def share_of(blocks: int, step: int, tiles: int, programs: int) -> int:
    """Blocks for each program. Sums are split evenly until there are about `programs`."""
    steps = cdiv(blocks, step)
    wanted = min(cdiv(programs, tiles), max(1, steps // _SHORTEST_SHARE))
    counts = chain(range(wanted, 0, -1), range(wanted + 1, steps + 1))
    count = next(c for c in counts if steps % c == 0 and steps // c * step <= EXACT_BLOCKS)
    return int(steps // count * step)
