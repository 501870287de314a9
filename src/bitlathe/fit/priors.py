"""What plain `int8` assumes about a weight's inputs when it has no data: four guesses.

- An input whose column of weights is unusually small is unusually large, which is how training
  keeps its share of the sum in proportion. *Column scales* move half of that imbalance, in the
  exponent, from the activations into the weights.
- A mean that all rows share, as those of an output head do, only widens their range. It is kept
  exactly, as a term of rank 1.
- In a layer that widens, a row far larger than the rest makes a massive activation, which a later
  layer has to cancel to a fraction of a percent. Such rows are kept exactly too.
- Neighbouring pixels are alike, so one tap of a filter can make up for another's rounding error.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bitlathe.fit.feedback import codes_with_feedback
from bitlathe.fit.groups import rows_at_once
from bitlathe.fit.scales import Scaler
from bitlathe.formats.default import ROWS, Use, meets_rows
from bitlathe.formats.scheme import Scheme, weight_format
from bitlathe.formats.weights import WeightFormat

_FEWEST_ROWS = 8  # with fewer, columns differ too much by chance
# Layers with column scales cannot share their rounded inputs, so only a clear gain earns them:
# the guessed inputs must have this many times the energy that even ones would.
_WORTH_SCALING = 8.0
_SMALLEST_COLUMN = 2.0**-20  # of the typical one
# The mean is kept apart if it has this share of the whole matrix's energy, or of any one column's.
_MEAN_OF_MATRIX, _MEAN_OF_COLUMN = 1 / 32, 0.9
_MASSIVE_ROW, _KEPT_ROWS = 3.0, 4  # if one row is this many times the usual, so many are kept
_NEIGHBOURS = 0.9  # the correlation of two adjacent pixels
_MOST_TAPS = 1024


@dataclass(frozen=True)
class Prior:
    column_scales: Tensor | None = None  # bfloat16 `[columns]`
    kept: Tensor | None = None  # float32 `[rank, columns]`, exactly; only beside column scales
    taps: tuple[int, ...] = ()  # of a filter whose rounding errors are to cancel


NO_PRIOR = Prior()


def settle_format(
    scheme: Scheme, shape: tuple[int, ...], blocks: Callable[[], Iterable[Tensor]], use: Use = ROWS
) -> tuple[WeightFormat, Prior]:
    """The format that the scheme gives this weight. `blocks` gives its rows, if they are needed."""
    format = weight_format(scheme, shape, use)
    if not scheme._is_default:
        return format, NO_PRIOR
    if use.kind == "filter" and 1 < math.prod(use.taps) <= _MOST_TAPS:
        return format, Prior(taps=use.taps)
    if not meets_rows(use) or not format.is_byte_wide or shape[-2] < _FEWEST_ROWS:
        return format, NO_PRIOR
    rows = (block.flatten(0, -2) for block in blocks())
    prior = _from_values(rows, math.prod(shape[:-1]), shape[-1], may_keep=len(shape) == 2)
    scaled, rank = prior.column_scales is not None, 0 if prior.kept is None else len(prior.kept)
    return replace(format, column_scales=scaled, rank=rank), prior


def _from_values(blocks: Iterable[Tensor], rows: int, columns: int, *, may_keep: bool) -> Prior:
    """The matrices of a stack get the same column scales, and keep no rows apart."""
    sums, largest = [], []
    for chunk in (part.float() for block in blocks for part in block.split(rows_at_once(columns))):
        squares = chunk.square()
        sums.append(torch.stack([chunk.sum(0), squares.sum(0)]))
        largest.append(_largest_rows(chunk, squares))
    mean, energy = torch.stack(sums).sum(0) / rows
    if not 0 < energy.mean() < math.inf:
        return NO_PRIOR
    shared, chance = mean.square(), 4 / rows
    is_centred = may_keep and bool(
        shared.sum() > (_MEAN_OF_MATRIX + chance) * energy.sum()
        or (shared > (_MEAN_OF_COLUMN + chance) * energy).any()
    )
    if is_centred:  # the mean is stored in bfloat16, whose rounding stays in the column
        energy = torch.maximum(energy - shared, shared * 2.0**-16)
    relative = (energy / energy.mean()).nan_to_num(1.0).clamp(min=_SMALLEST_COLUMN**2)
    scales, candidates = relative.pow(1 / 4).bfloat16(), torch.cat(largest)
    if is_centred:
        return Prior(scales, mean[None])
    kept = _largest_rows(candidates, candidates.square())
    if may_keep and rows >= 2 * columns and kept[0].square().sum() > _MASSIVE_ROW**2 * energy.sum():
        return Prior(scales, kept)
    return Prior(scales) if relative.reciprocal().mean() >= _WORTH_SCALING else NO_PRIOR


def _largest_rows(matrix: Tensor, squares: Tensor) -> Tensor:
    return matrix[squares.sum(1).topk(min(_KEPT_ROWS, len(matrix))).indices]


def kept_as_factors(matrix: Tensor, kept: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`up` and `down`. Each row takes the nearest of the kept ones, or none if zero is nearer.

    So a row of zeros stays exact.
    """
    down = kept.to(dtype)
    gains = torch.stack([(matrix * own).sum(1) - own.square().sum() / 2 for own in down.float()])
    best, chosen = gains.max(0, keepdim=True)
    return torch.zeros_like(gains).scatter_(0, chosen, (best > 0).float()).to(dtype), down


def codes_for_smooth_images(
    matrix: Tensor, scaler: Scaler, scaling: Tensor, taps: tuple[int, ...]
) -> Tensor:
    """Error feedback among the taps of each input channel, for a filter with a scale per row."""
    axes = [torch.arange(size, dtype=torch.float32, device=matrix.device) for size in taps]
    places = torch.cartesian_prod(*axes).view(-1, len(taps))
    moments = _NEIGHBOURS ** (places[:, None] - places).norm(dim=-1)
    rows, codes = rows_at_once(matrix.shape[1]), []
    for part, own in zip(matrix.split(rows), scaling.split(rows), strict=True):
        by_channel = part.unflatten(1, (len(places), -1)).mT
        scales = own.repeat_interleave(by_channel.shape[1], dim=0)
        rounded = codes_with_feedback(by_channel.flatten(0, 1), scaler, scales, moments)
        codes.append(rounded.reshape(by_channel.shape).mT.flatten(1))
    return torch.cat(codes)
