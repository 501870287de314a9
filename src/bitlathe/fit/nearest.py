"""Scales that span each group's range, and the nearest code for every weight."""

import torch
from torch import Tensor

from bitlathe.formats.weights import Coded, WeightFormat

_CHUNK = 1 << 20  # weights fitted at once: temporaries stay small and in cache


def fit_nearest(weight: Tensor, format: WeightFormat, *, one_scale: bool = False) -> Coded:
    """Quantize `weight`, `[..., rows, columns]`. With `one_scale`, all rows share a range."""
    *outer, columns = weight.shape
    matrix = weight.detach().reshape(-1, columns)
    extremes = torch.stack(matrix.aminmax()).float()
    if not extremes.isfinite().all():
        raise ValueError("the weight holds NaN or infinity")

    codes, scaling = [], []
    for chunk in torch.split(matrix, max(1, _CHUNK // columns)):
        groups = _grouped(chunk.float(), min(format.group or columns, columns))
        spanned = extremes.expand(len(chunk), 1, 2) if one_scale else groups
        scaling.append(_span(spanned.amin(-1), spanned.amax(-1), format))
        codes.append(_nearest_codes(groups, scaling[-1], format).flatten(1)[:, :columns])
    return Coded(
        format,
        torch.cat(codes).view(weight.shape),
        torch.cat(scaling).view(*outer, -1, format.parts),
    )


def _grouped(matrix: Tensor, size: int) -> Tensor:
    """`[rows, groups, size]`. A short last group repeats its end, which keeps its range."""
    filler = matrix[:, -1:].expand(-1, -matrix.shape[1] % size)
    return torch.cat([matrix, filler], dim=1).view(len(matrix), -1, size)


def _span(low: Tensor, high: Tensor, format: WeightFormat) -> Tensor:
    steps = format.number.top_code - format.zero_code
    if not format.offset:
        return (torch.maximum(-low, high).abs() / steps).to(format.scale_dtype)[..., None]
    offset = low.to(format.scale_dtype)
    scale = (high / steps - offset.float() / steps).to(format.scale_dtype)
    return torch.stack([scale, offset], dim=-1)


def _nearest_codes(groups: Tensor, scaling: Tensor, format: WeightFormat) -> Tensor:
    scale = scaling[..., :1].float()
    shifted = groups - scaling[..., 1:].float() if format.offset else groups
    steps = (shifted / scale.where(scale != 0, 1.0)).round_()
    return steps.add_(format.zero_code).clamp_(0, format.number.top_code).to(torch.uint8)
