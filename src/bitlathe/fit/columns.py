"""What the sizes of a matrix's columns say about its inputs, when there is no data to ask.

Trained networks have a few inputs that are far larger than the rest, and training leaves the
columns that they meet unusually small or unusually large. So the errors of odd columns count for
more. Random weights have no such columns, and are weighted evenly.

The weights of a group share one step, which the largest of them set, so a small column is also
rounded coarsely for its size. Dividing each column by its size, and multiplying the inputs by it
instead, lets all columns use the whole grid, as in SINQ (Müller et al., 2025).
"""

import torch
from torch import Tensor

from bitlathe.fit.groups import rows_at_once
from bitlathe.formats.weights import WeightFormat

_FEWEST_ROWS = 64  # with fewer, columns differ too much by chance
_MOST_IMPORTANT = 32.0
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-4, 2.0**8


def column_energies(matrix: Tensor) -> Tensor:
    """Over that of the median column. Rows have scales of their own, so all count alike."""
    chunks = matrix.split(rows_at_once(matrix.shape[1]))
    energies = torch.stack([_shares(rows) for rows in chunks]).sum(0)
    return (energies / energies.where(energies > 0, torch.nan).nanmedian()).nan_to_num_(1.0)


def _shares(rows: Tensor) -> Tensor:
    """Each column's share of a row's energy, summed over the rows."""
    squares = (rows.float() / rows.abs().amax(1, keepdim=True)).square_()
    return squares.div_(squares.sum(1, keepdim=True)).nansum(0)


def column_scales(energies: Tensor) -> Tensor:
    return energies.sqrt().clamp_(_SMALLEST_SCALE, _LARGEST_SCALE).bfloat16()


def is_worth_guessing(format: WeightFormat, rows: int) -> bool:
    """Rotation mixes the columns, and a scale for many of them should not be set by a few."""
    short_groups = format.group is not None and format.group <= 128
    return format.number.bits < 8 and short_groups and not format.rotation and rows >= _FEWEST_ROWS


def guessed_importance(energies: Tensor, rows: int) -> Tensor:
    chance = 1 + 2 * (2 / rows) ** 0.5  # two standard deviations for normal weights
    oddness: Tensor = torch.maximum(energies, 1 / energies).nan_to_num(1.0, 1.0) / chance
    return oddness.square().clamp(1, _MOST_IMPORTANT)
