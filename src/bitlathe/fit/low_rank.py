"""The strongest directions of a matrix, by a randomized singular value decomposition."""

import torch
from torch import Tensor

_SPARE_DIRECTIONS = 8
_POWER_ROUNDS = 4


def strongest_directions(
    matrix: Tensor, rank: int, importance: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`up` and `down`, `rank` rows each, with `up.T @ down` as close to `matrix` as can be.

    `importance` weighs the squared errors of each column. Torch's random state is left alone.
    """
    unit = matrix / matrix.abs().max().clamp(min=torch.finfo(matrix.dtype).tiny)
    weighted = unit if importance is None else unit * importance.sqrt()
    width = min(rank + _SPARE_DIRECTIONS, *matrix.shape)
    seeded = torch.Generator("cpu").manual_seed(0)
    probes = torch.randn(matrix.shape[1], width, generator=seeded, device="cpu").to(matrix)
    for _ in range(_POWER_ROUNDS):
        basis = torch.linalg.qr(weighted @ probes).Q
        probes = weighted.T @ basis
    up = (basis @ torch.linalg.svd(probes, full_matrices=False).Vh[:rank].T).T
    return up, up @ matrix
