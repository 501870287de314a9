# mypy: allow-untyped-decorators
"""Decoding rows of a weight to memory: embeddings, dequantizing, and slabs for large products."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from bitlathe.formats.panels import Panels
from bitlathe.formats.weights import unpermuted
from bitlathe.kernels.gpu.activations import rotate
from bitlathe.kernels.gpu.coding import Coding, coding_of
from bitlathe.kernels.gpu.decode import BLOCK, Matrix, decode_tile, matrix_of
from bitlathe.kernels.problems.linear import LookupKernel, LookupProblem

_ROWS, _BLOCKS = 32, 4


@triton.jit
def _decode_rows(
    matrix: tl.tuple,
    indices: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    W: tl.constexpr,
    COLUMNS: tl.constexpr,
    LARGEST: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    across: tl.constexpr = (W.blocks + BLOCKS - 1) // BLOCKS
    places = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    block = tl.program_id(0) % across * BLOCKS
    if indices is None:
        tile = decode_tile(matrix, first + places, first + places < matrix[3], block, BLOCKS, W)
    else:
        rows = tl.load(indices + places, places < count, 0)
        known = (rows >= 0) & (rows < stop)
        tile = decode_tile(matrix, rows, known, block, BLOCKS, W)
        tile = tl.where(known[:, None], tile, float("nan"))
    if LARGEST is not None:  # a grid may reach just past the largest half
        tile = tl.where(tile > LARGEST, LARGEST, tl.where(tile < -LARGEST, -LARGEST, tile))
    columns = block * BLOCK + tl.arange(0, BLOCKS * BLOCK)[None, :]
    inside = (places[:, None] < count) & (columns < COLUMNS)
    tl.store(out + places[:, None] * COLUMNS + columns, tile, inside)


def decode_rows(
    matrix: Matrix, coding: Coding, rows: range, out: Tensor, indices: Tensor | None = None
) -> None:
    """Fill the contiguous matrix `out` with `rows`, or with those of them that `indices` names."""
    count, columns = out.shape
    narrows = coding.operand == tl.float32 and out.itemsize == 2
    tiles = triton.cdiv(count, _ROWS) * triton.cdiv(coding.blocks, _BLOCKS)
    _decode_rows[(tiles,)](
        *(matrix, indices, rows.start, rows.stop, out, count, coding, columns),
        *(torch.finfo(out.dtype).max if narrows else None, _ROWS, _BLOCKS),
        enable_fp_fusion=False,
    )


def run_lookup(layout: Panels, buffer: Tensor, indices: Tensor | None, out: Tensor) -> None:
    """An index out of range reads nothing and gives NaN: under a CUDA graph no one has checked."""
    indices = None if indices is None else indices.flatten()
    results = out.view(layout.matrices, -1, layout.columns)
    single = Panels(layout.format, layout.shape[-2:]) if len(layout.shape) > 2 else layout
    with torch.cuda.device_of(out):
        for own, result in zip(buffer.view(layout.matrices, -1), results, strict=True):
            _look_up(single, own, indices, result)


def _look_up(layout: Panels, buffer: Tensor, indices: Tensor | None, out: Tensor) -> None:
    format = layout.format
    values = torch.empty_like(out, dtype=torch.float32) if format.is_refined else out
    coding = coding_of(format, layout.blocks, torch.float32, True, None)
    decode_rows(matrix_of(layout, buffer), coding, range(layout.rows), values, indices)
    if format.rank:
        extras = layout.extras_in(buffer)
        up = extras["up"] if indices is None else extras["up"][:, indices % layout.rows]
        values.addmm_(up.float().T, extras["down"].float())
    if format.is_refined:
        values = rotate(values, format.rotation, inverse=True) if format.rotation else values
        if format.column_scales:
            values *= layout.extras_in(buffer)["column_scales"]
        if format.permuted:
            values = unpermuted(values, layout.extras_in(buffer)["permutation"])
        out.copy_(values.clamp_(torch.finfo(out.dtype).min, torch.finfo(out.dtype).max))


def build(problem: LookupProblem) -> LookupKernel:
    return run_lookup
