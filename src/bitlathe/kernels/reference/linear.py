"""A route's arithmetic, stated plainly: round the activations, then multiply the real values."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from bitlathe.formats.panels import PANEL, Panels
from bitlathe.formats.rotation import rotated_inputs
from bitlathe.formats.routes import SMALLEST_ABSMAX, Route
from bitlathe.formats.weights import Coded, permuted
from bitlathe.kernels.problems.linear import LinearCall, LinearKernel, LinearProblem

_DECODED_AT_ONCE = 1 << 22  # weights; a large layer never has a whole float copy


def round_activations(x: Tensor, route: Route, input_range: Tensor | None = None) -> Tensor:
    """The values that the route's codes and scales stand for, in the type to sum in."""
    # Sums in float64 round to the same result whatever order the BLAS picks for this batch.
    wide = torch.float64 if x.device.type == "cpu" else torch.float32
    if route.largest is None:
        return (x.bfloat16() if route.in_bfloat16 else x).to(wide)
    columns = x.shape[-1]
    size = route.group or columns
    groups: Tensor = pad(x.float(), (0, -columns % size)).unflatten(-1, (-1, size))
    absmax = groups.abs().amax(-1, keepdim=True)
    if input_range is not None:
        absmax = input_range.abs().max() + (absmax - absmax)  # a row that is not finite stays so
        groups = groups.clamp(-absmax, absmax)
    absmax = absmax.clamp(min=SMALLEST_ABSMAX)
    # A tensor, since a Python number would be divided by way of the reciprocal.
    largest = torch.full_like(absmax, route.largest)
    scaled = groups * (largest / absmax)
    codes = scaled.round() if route.floats is None else route.floats.round(scaled)
    return (codes.to(wide) * (absmax / largest).to(wide)).flatten(-2)[..., :columns]


def multiply(x: Tensor, matrix: Coded, route: Route) -> Tensor:
    """`x @ matrix.T` by this route, in the type to sum in."""
    format, extras = matrix.format, matrix.extras
    if format.is_refined:
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        x = permuted(x, extras["permutation"]) if format.permuted else x
        x = rotated_inputs(x, format.rotation, extras.get("column_scales"))
    rounded = round_activations(x, route, extras.get("input_range"))
    wide = rounded.dtype
    product = linear(rounded, matrix.scaled_levels(route).to(wide))
    if format.rank:  # this term takes the activations unrounded
        product += linear(x.to(wide), extras["down"].to(wide)) @ extras["up"].to(wide)
    return product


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
        step = max(1, _DECODED_AT_ONCE // (layout.columns * PANEL))
        for first in range(0, layout.panels, step):
            panels = torch.arange(first, min(first + step, layout.panels), device=buffer.device)
            outputs = slice(first * PANEL, min((first + step) * PANEL, layout.rows))
            product = multiply(x, layout.unpack_panels(buffer, panels), route)
            product = product[..., : outputs.stop - outputs.start]
            out[..., outputs] = product if bias is None else product + bias[outputs]


def build(problem: LinearProblem) -> LinearKernel:
    def bind(layout: Panels) -> LinearCall:
        return partial(run_linear, problem.route, layout)

    return bind
