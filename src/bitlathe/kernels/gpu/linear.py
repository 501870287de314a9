"""A linear layer: encode the rows, then multiply in the way that suits their number.

A call allocates through torch and never waits for the card, so a CUDA graph can hold it.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from triton import cdiv

from bitlathe.formats.panels import BLOCK, PANEL, Panels
from bitlathe.formats.routes import Route
from bitlathe.formats.weights import permuted
from bitlathe.kernels.gpu import matmul, slabs, tiling
from bitlathe.kernels.gpu.activations import encode, rotate
from bitlathe.kernels.gpu.coding import Coding, coding_of
from bitlathe.kernels.gpu.decode import matrix_of
from bitlathe.kernels.gpu.lookup import decode_rows
from bitlathe.kernels.gpu.one_row import one_row
from bitlathe.kernels.gpu.products import Product, unscaled_objection
from bitlathe.kernels.gpu.slabs import Multiply, Work
from bitlathe.kernels.problems.linear import LinearKernel, LinearProblem


@dataclass(frozen=True)
class Linear:
    """Without a `product`, operands have the input's type and carry their own scales."""

    layout: Panels
    route: Route
    dtype: torch.dtype
    product: Product | None
    multiply_slab: Multiply

    @cached_property
    def operand(self) -> torch.dtype:
        return self.product.operand if self.product else self.dtype

    @cached_property
    def fused_coding(self) -> Coding:
        """Levels stay exact where the operand holds them and the epilogue can scale them."""
        format = self.layout.format
        inexact = format.offset or unscaled_objection(format, self.route, self.operand) is not None
        return self._coding(scaled=not self.product and inexact)

    @cached_property
    def slab_coding(self) -> Coding:
        return self._coding(scaled=not self.product)

    def _coding(self, *, scaled: bool) -> Coding:
        return coding_of(self.layout.format, self.layout.blocks, self.operand, scaled, self.route)

    def __call__(
        self, x: Tensor, buffer: Tensor, bias: Tensor | None, out: Tensor, rows: int
    ) -> None:
        with torch.cuda.device_of(x):
            self.run(x.view(rows, -1), buffer, bias, out.view(rows, -1))

    def run(
        self, x: Tensor, buffer: Tensor, bias: Tensor | None, out: Tensor, first: int = 0
    ) -> None:
        """For as many outputs as `out` has, from output `first`."""
        layout, format, (rows, outputs) = self.layout, self.layout.format, out.shape
        if format.permuted:
            x = permuted(x, layout.extras_in(buffer)["permutation"])
        if format.column_scales:
            x = x * layout.extras_in(buffer)["column_scales"].float()
        if format.rotation:
            x = rotate(x, format.rotation)
        encoded = encode(x, layout, buffer, self.route, self.operand, codes=bool(self.product))
        work = Work(*encoded, matrix_of(layout, buffer), self.fused_coding, first, bias, out)
        if rows == 1 and not self.product and outputs == layout.rows:
            self._one_row(work)
        elif tiling.is_staged(rows, outputs, layout.blocks):
            self._staged(work._replace(coding=self.slab_coding))
        else:
            self._fused(work)
        if format.rank:  # this term takes the activations unrounded
            extras = layout.extras_in(buffer)
            projection = x @ extras["down"].to(x.dtype).T
            up = extras["up"][:, first : first + outputs]
            out.addmm_(projection.to(out.dtype), up.to(out.dtype))

    def _one_row(self, work: Work) -> None:
        panels, processors = self.layout.panels, tiling.processors(work.x.device)
        tile = tiling.one_row_tile(work.coding, panels, processors)
        one_row[(panels,)](
            *(work.x, work.matrix, work.ends, work.coding, tile.blocks, tile.stages),
            num_warps=tile.warps,
            enable_fp_fusion=True,
        )

    def _fused(self, work: Work) -> None:
        blocks, (rows, outputs) = self.layout.blocks, work.out.shape
        tile = tiling.fused_tile(work.coding, min(rows, tiling.MOST_FUSED_ROWS))
        tiles = cdiv(outputs, tile.outputs) * cdiv(rows, tile.rows)
        programs = tiling.processors(work.x.device) * 8 // tile.warps
        share = tiling.share_of(blocks, tile.blocks, tiles, programs)
        count, shares = cdiv(blocks, share), None
        if count > 1:
            sums = torch.int32 if self.operand == torch.int8 else torch.float32
            shares = work.out.new_empty((count, rows, outputs), dtype=sums)
        matmul.fused[(tiles, count)](
            *(work.x, work.matrix, work.ends, shares, rows, work.coding),
            *(tile.outputs, tile.rows, tile.blocks, share),
            num_warps=tile.warps,
            enable_fp_fusion=True,
            num_stages=tile.stages,
        )
        if shares is not None:
            work.finish(shares)

    def _staged(self, work: Work) -> None:
        outputs, columns = work.out.shape[1], self.layout.blocks * BLOCK
        count = cdiv(outputs * columns * self.operand.itemsize, tiling.SLAB_BYTES)
        height = cdiv(outputs, count * PANEL) * PANEL
        memory = work.x.new_empty((height, columns))
        for start in range(0, outputs, height):
            part = work.part(start, start + height)
            slab = memory[: cdiv(part.out.shape[1], PANEL) * PANEL]
            decode_rows(work.matrix, work.coding, range(part.first, part.first + len(slab)), slab)
            self.multiply_slab(part, slab)


def build(product: Product | None, multiply: str, problem: LinearProblem) -> LinearKernel:
    """`multiply` names a function of `slabs.py`."""
    multiply_slab = getattr(slabs, multiply)
    return lambda layout: Linear(layout, problem.route, problem.dtype, product, multiply_slab)
