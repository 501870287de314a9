"""Tuning the scales and offsets once the codes are chosen.

Error feedback picks codes for scales that were fitted to the weights. With the codes fixed, the
error of the outputs is a quadratic in each group's scale and offset, so the groups move to its
minimum in turn, or as near to that as their stored form can come.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from bitlathe.formats.weights import Coded

Rounding = Callable[[Tensor], Tensor]  # of one group's `[rows, parts]`, to what can be stored


def tuned_scaling(matrix: Tensor, coded: Coded, moments: Tensor) -> Tensor:
    """`moments` are those of the inputs."""
    format, block, columns = coded.format, coded.format.scale_block, matrix.shape[1]
    size, scaling = format.group or columns, format.group_scaling(coded.scaling).clone()
    units = None if block is None else block.floats(coded.scaling, format.scale_dtype)
    levels, errors = format.grid.decode(coded.codes), matrix - coded.scaled_levels()
    for group, start in enumerate(range(0, columns, size)):
        span, now = slice(start, start + size), scaling[:, group]
        shapes = torch.stack([levels[:, span], torch.ones_like(levels[:, span])], dim=1)
        shapes = shapes[:, : scaling.shape[-1]]  # what a unit of the scale or offset adds
        curvature = shapes @ moments[span, span] @ shapes.mT
        slope = (shapes * (errors @ moments[span].T)[:, None]).sum(-1)
        if block is None or units is None:
            rounding = partial(_as_float, format.scale_dtype)
        else:
            rounding = partial(_as_multiple, units[:, group // block.groups].float(), block.bits)
        best = _best(now, curvature, slope, rounding)
        errors[:, span] -= (shapes * (best - now)[..., None]).sum(1)
        scaling[:, group] = best
    if block is None or units is None:
        return scaling.to(format.scale_dtype)
    multiples = block.split(scaling) / units[..., None, :]
    return block.pack(multiples.nan_to_num_(0.0).round_(), units)


def _best(now: Tensor, curvature: Tensor, slope: Tensor, rounding: Rounding) -> Tensor:
    """The scale and the offset can make up for each other, so each is tried as the first to be
    rounded. A row that gains by neither stays as it is.
    """
    ideal = torch.linalg.solve_ex(curvature, slope).result.nan_to_num_(0.0, 0.0, 0.0)
    best, most = now, now.new_zeros(len(now), 1)
    for is_first in torch.eye(now.shape[1], dtype=torch.bool, device=now.device):
        step = (rounding(now + ideal) - now) * is_first
        rest = (slope - _times(curvature, step)) / curvature.diagonal(dim1=1, dim2=2)
        trial = rounding(now + step.where(is_first, rest))
        step = trial - now
        gain = (step * (2 * slope - _times(curvature, step))).sum(1, keepdim=True)
        is_better = (gain > most) & gain.isfinite()
        best, most = trial.where(is_better, best), gain.where(is_better, most)
    return best


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (matrices * vectors[:, None]).sum(-1)


def _as_float(dtype: torch.dtype, values: Tensor) -> Tensor:
    return values.to(dtype).float()


def _as_multiple(units: Tensor, bits: int, values: Tensor) -> Tensor:
    return (values / units).nan_to_num_(0.0).round_().clamp_(0, (1 << bits) - 1) * units
