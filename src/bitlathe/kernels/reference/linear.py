"""A route's arithmetic, stated plainly: round the activations, then multiply the real values."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from bitlathe.formats.panels import PANEL, Panels
from bitlathe.formats.routes import SMALLEST_PEAK, Route
from bitlathe.kernels.problems import LinearCall, LinearKernel, LinearProblem

_DECODED_AT_ONCE = 1 << 22  # weights; a large layer never has a whole float copy


def round_activations(x: Tensor, route: Route) -> Tensor:
    """The values that the route's codes and scales stand for, in the type to sum in."""
    # Sums in float64 round to the same result whatever order the BLAS picks for this batch.
    wide = torch.float64 if x.device.type == "cpu" else torch.float32
    if route.limit is None:
        return x.to(wide)
    columns = x.shape[-1]
    size = route.group or columns
    groups: Tensor = pad(x.float(), (0, -columns % size)).unflatten(-1, (-1, size))
    peak = groups.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_PEAK)
    limit = torch.full_like(peak, route.limit)  # a Python number would divide by its reciprocal
    codes = (groups * (limit / peak)).round()
    return (codes.to(wide) * (peak / limit).to(wide)).flatten(-2)[..., :columns]


def run_linear(
    route: Route,
    layout: Panels,
    x: Tensor,
    buffer: Tensor,
    bias: Tensor | None,
    out: Tensor,
    rows: int,
) -> None:
    with torch.autocast(x.device.type, enabled=False):
        rounded = round_activations(x, route)
        step = max(1, _DECODED_AT_ONCE // (layout.columns * PANEL))
        for first in range(0, layout.panels, step):
            panels = torch.arange(first, min(first + step, layout.panels), device=buffer.device)
            outputs = slice(first * PANEL, min((first + step) * PANEL, layout.rows))
            weight = layout.unpack_panels(buffer, panels).values()[: outputs.stop - outputs.start]
            shift = None if bias is None else bias[outputs].to(rounded.dtype)
            out[..., outputs] = linear(rounded, weight.to(rounded.dtype), shift)


def build(problem: LinearProblem) -> LinearKernel:
    def bind(layout: Panels) -> LinearCall:
        return partial(run_linear, problem.route, layout)

    return bind
