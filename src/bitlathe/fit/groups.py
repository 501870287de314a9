"""Fitting a whole matrix group by group, a few rows at a time."""

import torch
from torch import Tensor

from bitlathe.fit.scales import Scaler

_CHUNK = 1 << 19  # weights fitted at once: temporaries stay in cache
_SHORT_GROUP = 64  # up to here, groups lie side by side in memory so that their sums vectorize


def fit_scaling(
    matrix: Tensor, scaler: Scaler, importance: Tensor | None = None, *, one_scale: bool = False
) -> Tensor:
    """`[rows, groups, parts]`. `importance` has a weight for each column's squared errors."""
    rows, columns = matrix.shape
    if one_scale:
        repeated = None if importance is None else importance.repeat(1, rows)
        return scaler.fit(matrix.float().reshape(1, -1), repeated).expand(rows, 1, -1)
    size = min(scaler.format.group or columns, columns)

    def fit_rows(chunk: Tensor, span: slice) -> Tensor:
        part = chunk[:, span]
        length = min(size, part.shape[1])
        shares = None if importance is None else _grouped(importance[span].expand_as(part), length)
        return scaler.fit(_grouped(part, length), shares).view(len(part), -1, scaler.format.parts)

    whole = columns - columns % size
    spans = [slice(whole)] if whole == columns else [slice(whole), slice(whole, None)]
    return torch.cat(
        [
            torch.cat([fit_rows(chunk, span) for span in spans], dim=1)
            for chunk in matrix.split(rows_at_once(columns))
        ]
    )


def nearest_codes(matrix: Tensor, scaler: Scaler, scaling: Tensor) -> Tensor:
    rows = rows_at_once(matrix.shape[1])
    chunks = zip(matrix.split(rows), scaling.split(rows), strict=True)
    return torch.cat([scaler.grid.encode(steps_of(part, scaler, own)) for part, own in chunks])


def steps_of(matrix: Tensor, scaler: Scaler, scaling: Tensor) -> Tensor:
    """The weights in the units of the grid."""
    rows, columns = matrix.shape
    size = min(scaler.format.group or columns, columns)
    groups = torch.nn.functional.pad(matrix.float(), (0, -columns % size)).view(rows, -1, size)
    return scaler.steps(groups, scaling).flatten(1)[:, :columns].nan_to_num_()


def rows_at_once(columns: int) -> int:
    return max(1, _CHUNK // columns)


def _grouped(matrix: Tensor, size: int) -> Tensor:
    groups = matrix.float().reshape(-1, size)
    return groups.T.contiguous().T if size <= _SHORT_GROUP else groups.contiguous()
