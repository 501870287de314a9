"""Changing a quantized matrix without rounding it again.

An adapter's change is mostly smaller than a step between two levels, so new codes would equal the
old ones and the change would be lost. But a format has room for it beside the codes: scales for
rows and columns, and a low-rank term.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bitlathe.formats.scale_blocks import SLOT
from bitlathe.formats.scheme import LARGEST_RANK
from bitlathe.formats.weights import POWER_OF_TWO, Coded


@dataclass(frozen=True)
class Update:
    """A matrix becomes `row_scales[:, None] * matrix * column_scales + up.T @ down`, in float32."""

    up: Tensor  # [rank, rows]
    down: Tensor  # [rank, columns]
    row_scales: Tensor | None = None
    column_scales: Tensor | None = None

    def plus(self, up: Tensor, down: Tensor) -> "Update":
        return replace(self, up=torch.cat([self.up, up]), down=torch.cat([self.down, down]))

    def times_rows(self, scales: Tensor) -> "Update":
        whole = scales if self.row_scales is None else scales * self.row_scales
        return replace(self, up=self.up * scales, row_scales=whole)

    def times_columns(self, scales: Tensor) -> "Update":
        whole = scales if self.column_scales is None else scales * self.column_scales
        return replace(self, down=self.down * scales, column_scales=whole)

    def of_floats(self, matrix: Tensor) -> Tensor:
        if self.row_scales is not None:
            matrix = matrix * self.row_scales[:, None]
        if self.column_scales is not None:
            matrix = matrix * self.column_scales
        return matrix.addmm(self.up.T.to(matrix), self.down.to(matrix))

    def of_codes(self, coded: Coded) -> Coded:
        """Only scales and factors are rounded, to the types that the format keeps them in."""
        if self.row_scales is not None:
            coded = _with_rows_scaled(coded, self.row_scales)
        format, extras = coded.format, dict(coded.extras)
        order = extras["permutation"].long() if format.permuted else slice(None)
        if self.column_scales is not None:
            scales = self.column_scales[order] * extras.get("column_scales", 1)
            extras["column_scales"] = scales.bfloat16()
        down = self.down[:, order] / extras.get("column_scales", 1)
        ups, downs = [self.up], [format.rotation.apply(down) if format.rotation else down]
        if format.rank:
            ups, downs = [extras["up"].float(), *ups], [extras["down"].float(), *downs]
            if self.row_scales is not None:
                # That term may be far larger than the rest, so it is not rounded again.
                ups.append(ups[0] * (self.row_scales - 1))
                downs.append(downs[0])
        up, down = _fewest_factors(torch.cat(ups), torch.cat(downs))
        extras |= {"up": up.to(format.factor_dtype), "down": down.to(format.factor_dtype)}
        format = replace(
            format, rank=len(up), column_scales="column_scales" in extras, bounded=False
        )
        return Coded(format, coded.codes, coded.scaling, extras)


def _with_rows_scaled(coded: Coded, scales: Tensor) -> Coded:
    """Any low-rank term is left as it is."""
    format = coded.format
    if format.scale_dtype == POWER_OF_TWO:
        format = replace(format, scale_dtype=torch.bfloat16)
    if (block := format.scale_block) is None:
        floats = coded.format.group_scaling(coded.scaling)
        scaling = (floats * scales[:, None, None]).to(format.scale_dtype)
    else:
        floats = block.floats(coded.scaling, format.scale_dtype).mul_(scales[:, None, None])
        scaling = torch.cat([coded.scaling[..., : block.first_float], floats.view(SLOT)], dim=-1)
    return replace(coded, format=format, scaling=scaling)


def _fewest_factors(up: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
    """No more than the matrix has rows or columns."""
    rank, shortest = len(up), min(up.shape[1], down.shape[1])
    if min(rank, shortest) > LARGEST_RANK:
        raise ValueError(f"its change has rank {rank}, and a format holds at most {LARGEST_RANK}")
    if rank <= shortest:
        return up, down
    left, strengths, right = torch.linalg.svd(up.T @ down, full_matrices=False)
    return (left * strengths).T, right
