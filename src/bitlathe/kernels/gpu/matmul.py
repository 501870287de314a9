# mypy: allow-untyped-decorators
"""Products on tensor cores, and their one epilogue.

Weights are the left operand, which is the one that Hopper takes from registers, so a tile of sums
is `[outputs, rows]`. The *ends* of a product are the tuple (the rows' row_terms, bias, out, its row
stride, first, outputs): it covers `outputs` rows of the matrix from row `first`.
"""

import triton
import triton.language as tl

from bitlathe.kernels.gpu.decode import BLOCK, PANEL, decode_tile, first_scales

_BAND = tl.constexpr(8)  # tiles of outputs that run together, so that L2 keeps both operands


@triton.jit
def _finish(
    sums: tl.tensor,
    matrix: tl.tuple,
    ends: tl.tuple,
    n: tl.tensor,
    m: tl.tensor,
    rows: tl.tensor,
    W: tl.constexpr,
) -> None:
    """Scale the sums of outputs `n` and rows `m`, add the bias and store."""
    row_terms, bias, out, stride, first, outputs = ends
    n, m, totals = n[:, None], m[None, :].to(tl.int64), sums.to(tl.float32)
    if not W.scaled:
        scaling = first_scales(matrix, first + n, W)
        scales = tl.load(scaling, n < outputs, 0.0).to(tl.float32)
        totals *= scales
        if W.offset:
            offsets = tl.load(scaling + PANEL, n < outputs, 0.0).to(tl.float32)
            if W.operand == tl.int8:  # its codes were centred
                offsets += scales * (1 << W.bits - 1)
            totals = tl.fma(offsets, tl.load(row_terms + rows + m, m < rows, 0.0), totals)
    if row_terms is not None:
        scales = tl.load(row_terms + m, m < rows, 0.0)
        if bias is not None:  # fused by hand, so that every kernel rounds alike
            totals = tl.fma(totals, scales, tl.load(bias + n, n < outputs, 0.0).to(tl.float32))
        else:
            totals *= scales
    elif bias is not None:
        totals += tl.load(bias + n, n < outputs, 0.0).to(tl.float32)
    tl.store(out + m * stride + n, totals, (n < outputs) & (m < rows))


@triton.jit
def _zeros(OUTPUTS: tl.constexpr, ROWS: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    return tl.zeros((OUTPUTS, ROWS), tl.int32 if W.operand == tl.int8 else tl.float32)


@triton.jit
def _tile(
    operands: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    W: tl.constexpr,
) -> tl.tensor:
    """From `count` rows of whole blocks, with zeros past their edges."""
    rows = first + tl.arange(0, ROWS)[:, None]
    columns = column + tl.arange(0, BLOCKS * BLOCK)[None, :]
    inside = rows < count
    if W.blocks % BLOCKS:
        inside &= columns < W.blocks * BLOCK
    return tl.load(operands + rows.to(tl.int64) * (W.blocks * BLOCK) + columns, inside, 0.0)


@triton.jit
def _accumulate(weights: tl.tensor, x: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Float32 operands take three TF32 products, which keep nearly all their bits.

    Hopper sums fp8 products in about 14 bits, so each step's sum is promoted: added in float32.
    """
    if weights.dtype == tl.float32:
        sums = tl.dot(weights, x, sums, input_precision="tf32x3")
    elif weights.dtype == tl.float8e4nv:
        sums = tl.dot(weights, x, sums, max_num_imprecise_acc=weights.shape[1])
    else:
        sums = tl.dot(weights, x, sums, out_dtype=sums.dtype)
    return sums


@triton.jit(do_not_specialize=["rows"])
def fused(
    x: tl.tensor,
    matrix: tl.tuple,
    ends: tl.tuple,
    shares: tl.tensor,
    rows: tl.tensor,
    W: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    SHARE: tl.constexpr,
) -> None:
    """Decodes the weights on their way to the tensor cores.

    Each program along the grid's second axis sums `SHARE` blocks. If there are several, they leave
    their sums in `shares`, `[share, row, output]`, for `gather_shares`.
    """
    first, outputs = ends[4], ends[5]
    row_tiles = tl.cdiv(rows, ROWS)
    n = tl.program_id(0) // row_tiles * OUTPUTS + tl.arange(0, OUTPUTS)
    first_row = tl.program_id(0) % row_tiles * ROWS
    m = first_row + tl.arange(0, ROWS)
    start = tl.program_id(1) * SHARE
    sums = _zeros(OUTPUTS, ROWS, W)
    for step in range(0, SHARE, BLOCKS):
        inputs = _tile(x, first_row, rows, (start + step) * BLOCK, ROWS, BLOCKS, W)
        weights = decode_tile(matrix, first + n, first + n < matrix[3], start + step, BLOCKS, W)
        sums = _accumulate(weights, inputs.T, sums)
    if shares is None:
        _finish(sums, matrix, ends, n, m, rows, W)
    else:
        places = (tl.program_id(1).to(tl.int64) * rows + m[None, :]) * outputs + n[:, None]
        tl.store(shares + places, sums, (n[:, None] < outputs) & (m[None, :] < rows))


@triton.jit(do_not_specialize=["rows"])
def gather_shares(
    shares: tl.tensor,
    stride: tl.tensor,
    matrix: tl.tuple,
    ends: tl.tuple,
    rows: tl.tensor,
    W: tl.constexpr,
    COUNT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The epilogue alone, on unscaled sums in memory. Unlike atomics, it adds in one order."""
    output_tiles = tl.cdiv(ends[5], OUTPUTS)
    n = tl.program_id(0) % output_tiles * OUTPUTS + tl.arange(0, OUTPUTS)
    m = (tl.program_id(0) // output_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    inside = (n[:, None] < ends[5]) & (m[None, :] < rows)
    sums = tl.zeros((OUTPUTS, ROWS), tl.int64 if W.operand == tl.int8 else tl.float32)
    for share in range(COUNT):
        sums += tl.load(shares + (share * rows + m[None, :]) * stride + n[:, None], inside, 0)
    _finish(sums, matrix, ends, n, m, rows, W)


@triton.jit(do_not_specialize=["rows"])
def staged(
    x: tl.tensor,
    slab: tl.tensor,
    matrix: tl.tuple,
    ends: tl.tuple,
    rows: tl.tensor,
    W: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    DESCRIBED: tl.constexpr,
) -> None:
    """Multiplies by a slab of weights that are already decoded, so no operand enters a register.

    A program takes tile after tile, and fetches the next one's operands during an epilogue.
    If `DESCRIBED`, both operands are tensor descriptors, for Hopper's copy engine.
    """
    output_tiles, row_tiles = tl.cdiv(ends[5], OUTPUTS), tl.cdiv(rows, ROWS)
    tiles, programs = output_tiles * row_tiles, tl.num_programs(0)
    finished = tl.program_id(0) - programs  # counted apart, which lets Triton overlap the two ends
    for tile in tl.range(tl.program_id(0), tiles, programs, flatten=DESCRIBED):
        output_tile, row_tile = _place(tile, output_tiles, row_tiles)
        sums = _zeros(OUTPUTS, ROWS, W)
        for column in range(0, W.blocks * BLOCK, BLOCKS * BLOCK):
            if DESCRIBED:
                weights = slab.load([output_tile * OUTPUTS, column])
                inputs = x.load([row_tile * ROWS, column])
            else:
                weights = _tile(slab, output_tile * OUTPUTS, ends[5], column, OUTPUTS, BLOCKS, W)
                inputs = _tile(x, row_tile * ROWS, rows, column, ROWS, BLOCKS, W)
            sums = _accumulate(weights, inputs.T, sums)
        finished += programs
        output_tile, row_tile = _place(finished, output_tiles, row_tiles)
        n = output_tile * OUTPUTS + tl.arange(0, OUTPUTS)
        _finish(sums, matrix, ends, n, row_tile * ROWS + tl.arange(0, ROWS), rows, W)


@triton.jit
def _place(tile: tl.tensor, output_tiles: tl.tensor, row_tiles: tl.tensor) -> tl.tuple:
    band, within = tile // (row_tiles * _BAND) * _BAND, tile % (row_tiles * _BAND)
    height = tl.minimum(output_tiles - band, _BAND)
    return band + within % height, within // height
