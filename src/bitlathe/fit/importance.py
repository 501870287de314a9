"""Which columns matter most, guessed from the weights alone.

Trained networks have a few inputs that are far larger than the rest, and training leaves the
columns that they meet unusually small or unusually large. Random weights have no such columns, and
are weighted evenly.
"""

import torch
from torch import Tensor

from bitlathe.fit.groups import rows_at_once
from bitlathe.formats.weights import WeightFormat

_FEWEST_ROWS = 64  # with fewer, columns differ too much by chance
_MOST = 32.0


def is_worth_guessing(format: WeightFormat, rows: int) -> bool:
    """Rotation mixes the columns, and a scale for many of them should not be set by a few."""
    short_groups = format.group is not None and format.group <= 128
    return format.number.bits < 8 and short_groups and not format.rotation and rows >= _FEWEST_ROWS


def guessed_importance(matrix: Tensor) -> Tensor:
    absmax = torch.stack(matrix.aminmax()).float().abs().max()
    chunks = matrix.split(rows_at_once(matrix.shape[1]))
    energy = torch.stack([(chunk.float() / absmax).square_().sum(0) for chunk in chunks]).sum(0)
    ratio = energy / energy.median()
    chance = 1 + 2 * (2 / len(matrix)) ** 0.5  # two standard deviations for normal weights
    oddness: Tensor = torch.maximum(ratio, 1 / ratio).nan_to_num(1.0, 1.0) / chance
    return oddness.square().clamp(1, _MOST)
