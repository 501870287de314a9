"""The scale and offset of each group: spanning its range, or with the least squared error.

A *scaling* is `[..., parts]`, the scale and then any offset, in the type that the format stores.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from bitlathe.formats.catalog import BFLOAT16, FLOAT16
from bitlathe.formats.numbers import Integer, Number
from bitlathe.formats.weights import WeightFormat

# Each trial stretches a group about its mean, so that the ends clip, and slides it along the grid.
# Stretches are powers of the group's reach, and slides are in steps of the grid.
_TRIALS = ((0, 0), (0.2, 0.25), (0.2, -0.25), (0.4, 0), (-0.25, 0.2), (-0.25, -0.2), (0.8, 0))


@dataclass(frozen=True)
class Scaler:
    """Fits scalings for one format's grid, or for learned levels in its place."""

    format: WeightFormat
    grid: Number

    def fit(self, groups: Tensor, importance: Tensor | None = None) -> Tensor:
        """For float32 `[count, size]`. `importance` weighs each squared error."""
        spanning = self._span(groups)
        # From 8 bits on there is next to nothing to gain, and outliers are better left unclipped.
        if self.grid.bits >= 8:
            return spanning
        steps = self.steps(groups, spanning)
        gain, shift = _Search(steps, importance, self.grid, self.format.offset).run()
        scale, *base = spanning.float().split(1, dim=-1)
        wanted = torch.cat([gain * scale, *(part + shift * scale for part in base)], dim=-1)
        stored = wanted.to(self.format.scale_dtype)
        # Far from zero, rounding the offset can move a narrow group off its grid.
        drift = (stored.float() - wanted)[..., -1:].abs()
        return torch.where(drift < wanted[..., :1].abs() * self._mean_step / 2, stored, spanning)

    def steps(self, groups: Tensor, scaling: Tensor) -> Tensor:
        """The weights in the units of the grid."""
        scale, *offset = scaling.float().split(1, dim=-1)
        scale = scale.where(scale != 0, 1.0)
        steps: Tensor = groups / scale
        return steps.sub_(offset[0] / scale) if offset else steps

    @property
    def _mean_step(self) -> float:
        return (self.grid.high - self.grid.low) / max(len(self.grid.ladder) - 1, 1)

    def _span(self, groups: Tensor) -> Tensor:
        grid, dtype = self.grid, self.format.scale_dtype
        low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        absmax = torch.maximum(-low, high).abs()
        if grid in (FLOAT16, BFLOAT16):  # scales that change no digit, so halves stay as they are
            power = (absmax / grid.high).log2().ceil().clamp(min=-100).exp2()
            scale = power if grid == FLOAT16 else torch.ones_like(absmax)
            return torch.cat([scale, torch.zeros_like(absmax)], -1)[:, : self.format.parts].to(
                dtype
            )
        if not self.format.offset:
            flips = isinstance(grid, Integer) and grid.bits < 8  # the absmax may use the spare code
            return (
                (torch.where(high > -low, -absmax, absmax) if flips else absmax)
                .div(grid.high)
                .to(dtype)
            )
        width = grid.high - grid.low
        offset = round_down(low - (high / width - low / width) * grid.low, dtype)
        scale = high / grid.high - offset.float() / grid.high
        return torch.cat([scale.to(dtype), offset], dim=-1)


class _Search:
    """Rounds the groups in several ways, and regresses each group on its rounded self."""

    def __init__(
        self, steps: Tensor, importance: Tensor | None, grid: Number, offset: bool
    ) -> None:
        self.grid, self.offset = grid, offset
        self.share = None if importance is None else importance / importance.mean(-1, keepdim=True)
        self.centre = self._mean(self._weighted(steps)) * offset
        self.centred = steps.sub_(self.centre)

    def run(self) -> tuple[Tensor, Tensor]:
        """The best `gain` and `shift`: `steps` is close to `level * gain + shift`."""
        trials = (self._regress(*trial) for trial in self._trials())
        best = next(trials)
        for trial in trials:
            best = torch.where(trial[0] > best[0], trial, best)
        again = self._regress(1 / best[1].where(best[1] != 0, 1.0), best[2])
        _, gain, mean_level = torch.where(again[0] > best[0], again, best)
        return gain, self.centre - gain * mean_level

    def _trials(self) -> Iterator[tuple[Tensor | float, Tensor]]:
        grid = self.grid
        step = grid.high - float(grid.ladder[-2])
        # Coarse grids and long groups gain the most from clipping.
        reach = 1 + 0.6 * math.log2(self.centred.shape[-1]) * step / (grid.high - grid.low)
        for power, slide in _TRIALS:
            yield reach**power, self.centre + slide * step * self.offset
        if self.offset and grid.low < 0:  # levels that crowd around zero want the mean there
            absmax = self.centred.abs().amax(-1, keepdim=True).clamp(min=1e-6 * grid.high)
            for power, _ in _TRIALS:
                yield reach**power * grid.high / absmax, torch.zeros_like(self.centre)

    def _regress(self, stretch: Tensor | float, place: Tensor) -> Tensor:
        """Stacked for each group: the variance explained, the gain, and the mean level."""
        levels = self.grid.round((self.centred * stretch).add_(place))
        weighted = self._weighted(levels)
        mean = self._mean(weighted) if self.offset else self.centre
        covariance = self._mean(weighted * self.centred)
        variance = self._mean(levels.mul_(weighted)) - mean.square()
        gain = (covariance / variance).nan_to_num_(0.0, 0.0, 0.0)
        return torch.stack([gain * covariance, gain, mean])

    def _weighted(self, values: Tensor) -> Tensor:
        return values if self.share is None else values * self.share

    def _mean(self, values: Tensor) -> Tensor:
        return values.sum(-1, keepdim=True) / values.shape[-1]


def round_down(values: Tensor, dtype: torch.dtype) -> Tensor:
    nearest = values.to(dtype)
    below = nearest.nextafter(torch.full_like(nearest, -math.inf))
    return torch.where(nearest > values, below, nearest).clamp(min=torch.finfo(dtype).min)
