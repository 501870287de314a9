"""Scales and codes for the bounded weights of `formats/bounded.py`."""

import torch
from torch import Tensor

from bitlathe.formats.bounded import BOUND, sums_by_sign
from bitlathe.formats.numbers import Number

_ROUNDING = 2  # what rounding four weights can add to their sum


def widened_scaling(matrix: Tensor, scaling: Tensor, *, one_scale: bool) -> Tensor:
    absmaxes = sums_by_sign(matrix.float() / (BOUND - _ROUNDING)).amax(-1)
    return torch.maximum(scaling, absmaxes.max() if one_scale else absmaxes[:, None, None])


def bounded_codes(codes: Tensor, grid: Number) -> Tensor:
    """Error feedback may push a sum past the bound. Its weights then shrink in proportion."""
    levels = grid.decode(codes)
    return grid.encode((levels * BOUND / sums_by_sign(levels).clamp(min=BOUND)).trunc())
