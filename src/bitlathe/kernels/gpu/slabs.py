"""The ways to multiply many rows by a slab of decoded weights: Triton's, and torch's libraries."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

from bitlathe.compat.torch import scaled_mm
from bitlathe.formats.panels import BLOCK, PANEL
from bitlathe.kernels.gpu import matmul, tiling
from bitlathe.kernels.gpu.coding import Coding
from bitlathe.kernels.gpu.decode import Matrix


class Work(NamedTuple):
    """Encoded rows times as many rows of a matrix as `out` has columns, from row `first`."""

    x: Tensor
    row_terms: Tensor | None
    matrix: Matrix
    coding: Coding
    first: int
    bias: Tensor | None
    out: Tensor  # its rows may lie apart

    @property
    def ends(self) -> tuple[object, ...]:
        return (
            self.row_terms,
            self.bias,
            self.out,
            self.out.stride(0),
            self.first,
            self.out.shape[1],
        )

    def part(self, start: int, stop: int) -> "Work":
        bias = None if self.bias is None else self.bias[start:stop]
        return self._replace(first=self.first + start, bias=bias, out=self.out[:, start:stop])

    def finish(self, shares: Tensor) -> None:
        """Run the epilogue on unscaled sums `[share, row, outputs or more]`."""
        rows, outputs = self.out.shape
        together = 1 if rows <= tiling.MOST_FUSED_ROWS else 8
        matmul.gather_shares[(cdiv(outputs, 512) * cdiv(rows, together),)](
            *(shares, shares.stride(1), self.matrix, self.ends, rows, self.coding),
            *(len(shares), 512, together),
            enable_fp_fusion=True,
        )


# The slab has whole panels and whole blocks.
Multiply = Callable[[Work, Tensor], None]


def in_triton(work: Work, slab: Tensor) -> None:
    tile, (rows, outputs) = tiling.staged_tile(slab.dtype, slab.device), work.out.shape
    programs = cdiv(outputs, tile.outputs) * cdiv(rows, tile.rows)
    x, weights, described = work.x, slab, tiling.is_hopper(slab.device)
    if described:  # a processor has room for one program, which therefore stays
        programs = min(programs, tiling.processors(slab.device))
        x = TensorDescriptor.from_tensor(x, [tile.rows, tile.blocks * BLOCK])
        weights = TensorDescriptor.from_tensor(slab, [tile.outputs, tile.blocks * BLOCK])
    matmul.staged[(programs,)](
        *(x, weights, work.matrix, work.ends, rows, work.coding),
        *(tile.outputs, tile.rows, tile.blocks, described),
        num_warps=tile.warps,
        enable_fp_fusion=True,
        num_stages=tile.stages,
    )


def as_floats(work: Work, slab: Tensor) -> None:
    """Both operands are scaled already, so this is what the float layer would run."""
    weights = slab[: work.out.shape[1]].T
    if work.bias is None:
        torch.mm(work.x, weights, out=work.out)
    else:
        torch.addmm(work.bias, work.x, weights, out=work.out)


def row_wise(work: Work, slab: Tensor) -> None:
    """Both vectors of scales go into the library's product, which writes whole, dense panels."""
    assert work.row_terms is not None
    buffer, scaling, *_ = work.matrix
    aligned = work.first % PANEL == 0 and (work.bias is None or work.bias.data_ptr() % 16 == 0)
    if not (aligned and work.out.is_contiguous() and work.out.shape[1] == len(slab)):
        return in_triton(work, slab)
    scales = buffer[scaling:].view(torch.float32)[work.first : work.first + len(slab)]
    factors = work.row_terms[0].view(-1, 1), scales.view(1, -1)
    options = {"out_dtype": work.out.dtype, "out": work.out}
    scaled_mm(work.x, slab.T, *factors, work.bias, **options)
    return None


def tensor_wise(work: Work, slab: Tensor) -> None:
    """The library's product runs with scales of one, and the epilogue follows it."""
    one = slab.new_ones((), dtype=torch.float32)
    work.finish(scaled_mm(work.x, slab.T, one, one, out_dtype=torch.float32)[None])
