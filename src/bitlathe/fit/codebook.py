"""Learning a matrix's levels, by turns with its scales."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from bitlathe.fit.groups import fit_scaling, steps_of
from bitlathe.fit.scales import Scaler
from bitlathe.formats.codebook import LARGEST_LEVEL, RAMPS, ramp_levels, step_bits
from bitlathe.formats.numbers import Table
from bitlathe.formats.weights import WeightFormat

_SAMPLE = 1 << 15  # weights, in whole rows
_TURNS = 4
_LLOYD_ROUNDS = 24
_BINS, _SMOOTH_BINS = 8192, 64
_REACH = LARGEST_LEVEL - 15  # leaves room for rounding a ramp's step


def scaler_for(format: WeightFormat, ramps: Tensor) -> Scaler:
    bits = format.number.bits
    return Scaler(format, Table("codebook", bits, tuple(ramp_levels(ramps, bits).tolist())))


def learn_ramps(
    matrix: Tensor, format: WeightFormat, importance: Tensor | None, *, one_scale: bool
) -> Tensor:
    """The best codebook found for a sample of the rows. The first that it tries is an even grid."""
    sample = matrix[:: max(1, matrix.numel() // _SAMPLE)].float()
    bits, columns = format.number.bits, matrix.shape[1]
    group_of = torch.arange(columns, device=matrix.device) // (format.group or columns)
    tried = []
    levels = torch.linspace(-1, 1, 1 << bits, device="cpu")
    for turn in range(_TURNS):
        ramps = _as_ramps(levels, bits)
        scaler = scaler_for(format, ramps)
        scaling = fit_scaling(sample, scaler, importance, one_scale=one_scale)
        steps = steps_of(sample, scaler, scaling)
        costs = scaling[:, group_of, 0].double().square() * (
            1 if importance is None else importance
        )
        tried.append((float((costs * (steps - scaler.grid.round(steps)).square()).sum()), ramps))
        start = None if turn == 0 else torch.from_numpy(scaler.grid.levels).double()
        levels = _k_means(steps.flatten().cpu().double(), costs.flatten().cpu(), 1 << bits, start)
        if not levels[0] < 0 < levels[-1]:  # nothing to learn from, such as a matrix of zeros
            break
    return min(tried, key=lambda attempt: attempt[0])[1].to(matrix.device)


def _k_means(values: Tensor, costs: Tensor, count: int, levels: Tensor | None) -> Tensor:
    """Lloyd's rounds, on running sums over a fine histogram."""
    density, edges = torch.histogram(values, _BINS, weight=costs)
    moments, _ = torch.histogram(values, _BINS, weight=costs * values)
    sums = pad(torch.stack([density, moments]).cumsum(1), (1, 0))
    if levels is None:
        levels = _companded(density, edges, count)
    for _ in range(_LLOYD_ROUNDS):
        cuts = torch.searchsorted(edges[:-1], (levels[1:] + levels[:-1]) / 2)
        cost, moment = sums[:, cuts].diff(prepend=sums[:, :1], append=sums[:, -1:])
        levels = torch.where(cost > 0, moment / cost, levels).sort().values
    return levels.float()


def _companded(density: Tensor, edges: Tensor, count: int) -> Tensor:
    """Levels as dense as the cube root of the values' density: the optimum when there are many."""
    merged = _BINS // _SMOOTH_BINS
    running = density.view(-1, merged).sum(1).pow(1 / 3).cumsum(0)
    wanted = (np.arange(count) + 0.5) / count * float(running[-1])
    return torch.from_numpy(np.interp(wanted, pad(running, (1, 0)), edges[::merged]))


def _as_ramps(levels: Tensor, bits: int) -> Tensor:
    """Stretch sorted levels over the integers, and join the ends of each ramp's share."""
    shares = (levels * (_REACH / levels.abs().max())).view(-1, 1 << step_bits(bits))
    last = shares.shape[1] - 1
    steps = ((shares[:, -1] - shares[:, 0]) / max(last, 1)).round()
    starts = ((shares[:, -1] + shares[:, 0] - steps * last) / 2).round()
    return pad(torch.stack([starts, steps]), (0, RAMPS - len(starts))).short()
