"""Error feedback, as in GPTQ (Frantar et al., 2022).

Columns are rounded one at a time. Inputs are correlated, so the columns still to come can be moved
to cancel much of each rounding error's effect on the outputs.
"""

import torch
from torch import Tensor

from bitlathe.fit.scales import Scaler

_BATCH = 64  # columns whose errors reach the rest in one matrix product


def codes_with_feedback(matrix: Tensor, scaler: Scaler, scaling: Tensor, moments: Tensor) -> Tensor:
    """Codes for a fixed scaling. `moments` are those of the inputs, and positive definite."""
    grid, columns = scaler.grid, matrix.shape[1]
    order = moments.diagonal().argsort(descending=True, stable=True)  # while most can still move
    spread = _spread(moments[order][:, order])
    original = matrix.T[order].float()
    groups = (order // (scaler.format.group or columns)).tolist()
    scales, *rest = scaling.float().permute(2, 1, 0).contiguous()
    offsets = rest[0] if rest else torch.zeros_like(scales)
    divisors = scales.where(scales != 0, 1.0)

    levels, errors = torch.empty_like(original), torch.empty_like(original)
    for start in range(0, columns, _BATCH):
        stop = min(start + _BATCH, columns)
        targets = torch.addmm(original[start:stop], spread[start:stop, :start], errors[:start])
        for column, target in enumerate(targets, start):
            group = groups[column]
            target.addmv_(errors[start:column].T, spread[column, start:column])
            levels[column] = grid.round(target.sub_(offsets[group]).div_(divisors[group]))
            rounded = torch.addcmul(offsets[group], levels[column], scales[group])
            torch.sub(original[column], rounded, out=errors[column])
    return grid.encode(levels)[order.argsort()].T


def _spread(moments: Tensor) -> Tensor:
    """`[i, j]`, for j < i: how far column i should move for each unit of column j's error.

    With `moments = L.T @ D @ L` and a unit lower triangle `L`, the loss of the errors `e` is the
    `D`-weighted square of `L @ e`, whose entry i depends only on the columns up to i.
    """
    factor, failed = torch.linalg.cholesky_ex(moments.flip(0, 1))
    if failed:  # float32 sums can lose definiteness when a few inputs dwarf the others
        return _spread(moments + moments.diagonal().diag() / 100)
    lower: Tensor = factor.flip(0, 1).T
    return lower / lower.diagonal()[:, None]
