"""Rounding each group's scale and offset to small multiples of two floats that a block shares."""

from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import pad

from bitlathe.fit.groups import rows_at_once
from bitlathe.fit.scales import Scaler, round_down
from bitlathe.formats.scale_blocks import ScaleBlock


def as_subscales(
    matrix: Tensor, scaler: Scaler, scaling: Tensor, block: ScaleBlock, importance: Tensor | None
) -> Tensor:
    """The scale blocks that serve `matrix` best, near its exact `scaling` `[rows, groups, 2]`."""
    rows = rows_at_once(matrix.shape[1])
    importance = matrix.new_ones(matrix.shape[1]) if importance is None else importance
    weights = _in_blocks(importance[None], scaler, block)
    return torch.cat(
        [
            _round(_in_blocks(part, scaler, block), weights, scaler, block.split(own), block)
            for part, own in zip(matrix.split(rows), scaling.split(rows), strict=True)
        ]
    )


def _in_blocks(matrix: Tensor, scaler: Scaler, block: ScaleBlock) -> Tensor:
    """`[rows, blocks, groups, size]`"""
    size = scaler.format.group or 1
    padded = pad(matrix.float(), (0, -matrix.shape[1] % (size * block.groups)))
    return padded.view(len(matrix), -1, block.groups, size)


def _round(
    values: Tensor, importance: Tensor, scaler: Scaler, scaling: Tensor, block: ScaleBlock
) -> Tensor:
    """Try the offset's multiple on either side. With each, try the two scales that come nearest to
    keeping the top of the group's grid in place.
    """
    most, steps, dtype = (1 << block.bits) - 1, scaler.grid.high, scaler.format.scale_dtype
    scale, offset = scaling.split(1, dim=-1)

    # Multiples have one sign. Beside a negative offset, a positive one has to make do with 0.
    least, greatest = offset.amin(-2, keepdim=True), offset.amax(-2, keepdim=True)
    unit = round_down(torch.where(least < 0, least, greatest) / most, dtype).float()
    multiples = _either_side(offset, unit, most)
    wanted = [scale + (offset / steps - unit * multiple / steps) for multiple in multiples]
    widest = torch.maximum(*wanted).amax(-2, keepdim=True)
    scale_unit = -round_down(-widest / most, dtype).float()
    units = torch.cat([scale_unit, unit], dim=-1)

    least_error = torch.full_like(scale, torch.inf)
    best = torch.zeros_like(scaling)
    for (multiple, own), side in product(zip(multiples, wanted, strict=True), (0, 1)):
        trial = torch.cat([_either_side(own, scale_unit, most)[side], multiple], dim=-1)
        error = _error(values, importance, scaler, trial * units, widest)
        best, least_error = trial.where(error < least_error, best), error.minimum(least_error)
    return block.pack(best, units[..., 0, :].to(dtype))


def _either_side(values: Tensor, unit: Tensor, most: int) -> list[Tensor]:
    exact = (values / unit).nan_to_num_(0.0, 0.0, 0.0).clamp_(0, most)
    return [exact.floor(), exact.ceil()]


def _error(
    values: Tensor, importance: Tensor, scaler: Scaler, scaling: Tensor, typical: Tensor
) -> Tensor:
    """Each group's squared error, in units of a `typical` scale so that it cannot overflow."""
    typical = typical.where(typical > 0, 1.0)
    scale, offset = (scaling / typical).split(1, dim=-1)
    above = (values / typical).sub_(offset)
    rounded = scaler.grid.round(above / scale.where(scale > 0, 1.0)).mul_(scale)
    return rounded.sub_(above).square_().mul_(importance).sum(-1, keepdim=True).nan_to_num_(1e38)
