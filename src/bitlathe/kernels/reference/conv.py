"""A convolution by its route, stated plainly: each patch is a row of a linear layer."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from bitlathe.compat.torch import autocast_off
from bitlathe.formats.filters import as_filter
from bitlathe.formats.routes import BYTE_LIMIT, SMALLEST_ABSMAX
from bitlathe.formats.weights import Coded
from bitlathe.kernels.problems.conv import ConvKernel, ConvProblem
from bitlathe.kernels.problems.geometry import Geometry
from bitlathe.kernels.reference.linear import multiply

_GATHERED_AT_ONCE = 1 << 20  # elements of patches


def padded(x: Tensor, geometry: Geometry) -> Tensor:
    """The image that the filter slides over. A transposed convolution spreads it out with zeros."""
    edges: list[int] = []
    for dim, axis in enumerate(geometry.axes, start=2):
        before, stride = axis.padding, axis.stride
        if geometry.transposed:
            spaced = pad(x.movedim(dim, -1)[..., None], (0, stride - 1)).flatten(-2)
            x, before, stride = spaced.movedim(-1, dim), axis.reach - 1 - before, 1
        after = (axis.outputs - 1) * stride + axis.reach - before - x.shape[dim]
        edges = [before, after if geometry.transposed else max(after, 0), *edges]
    return pad(x, edges, "constant" if geometry.padding_mode == "zeros" else geometry.padding_mode)


def patches(x: Tensor, geometry: Geometry) -> Tensor:
    """A view of the padded image as `[sample, *outputs, group, *taps, input]`.

    For a transposed convolution the taps are in reverse order.
    """
    view = padded(x, geometry)
    for dim, axis in enumerate(geometry.axes, start=2):
        stride = 1 if geometry.transposed else axis.stride
        view = view.unfold(dim, axis.reach, stride)[..., :: axis.dilation]
    grouped: Tensor = view.movedim(1, -1).unflatten(-1, (geometry.groups, -1))
    return grouped.movedim(-2, 1 + len(geometry.axes))


def _by_patches(problem: ConvProblem, x: Tensor, matrix: Coded) -> Tensor:
    geometry, rank = problem.geometry, len(problem.geometry.axes)
    groups = [
        _rows(matrix, slice(n * geometry.outputs, (n + 1) * geometry.outputs))
        for n in range(geometry.groups)
    ]
    view, results = patches(x, geometry), []
    for some in torch.split(view, max(1, _GATHERED_AT_ONCE // view[:, 0].numel()), dim=1):
        taps = some.flip(list(range(-rank - 1, -1))) if geometry.transposed else some
        pairs = zip(taps.flatten(-rank - 1).unbind(-2), groups, strict=True)
        results.append(torch.cat([multiply(*pair, problem.route) for pair in pairs], dim=-1))
    return torch.cat(results, dim=1).movedim(-1, 1)


def _rows(matrix: Coded, rows: slice) -> Coded:
    extras = {name: own[:, rows] if name == "up" else own for name, own in matrix.extras.items()}
    return Coded(matrix.format, matrix.codes[rows], matrix.scaling[rows], extras)


def _on_levels(x: Tensor, input_range: Tensor) -> Tensor:
    """Rounded to the 255 levels that span the range and include zero."""
    low, high = input_range
    reach = (high / 2 - low / 2).clamp(min=SMALLEST_ABSMAX)
    limit = torch.full_like(reach, BYTE_LIMIT)  # a Python number would divide by its reciprocal
    zero = (-low * (limit / reach)).round() - limit
    codes = ((x.float() * (limit / reach)).double() + zero).round().clamp(-limit, limit)
    return torch.addcmul(x - x, codes - zero, reach / limit)  # what is not finite becomes NaN


def _unrounded(geometry: Geometry, x: Tensor, matrix: Coded) -> Tensor:
    """torch's own convolution. On a CPU, float64 hides the order that it sums in."""
    x = x.double() if x.device.type == "cpu" else x
    weight = as_filter(
        matrix.values().to(x.dtype), geometry.filter, geometry.groups, geometry.transposed
    )
    padding = extra = [0] * len(geometry.axes)
    if geometry.transposed:
        padding = [axis.padding for axis in geometry.axes]
        extra = [
            a.outputs + 2 * a.padding - a.reach - (a.size - 1) * a.stride for a in geometry.axes
        ]
    else:
        x = padded(x, geometry)
    sizes = geometry.stride, padding, geometry.dilation
    return torch.convolution(x, weight, None, *sizes, geometry.transposed, extra, geometry.groups)


def run(problem: ConvProblem, x: Tensor, buffer: Tensor, bias: Tensor | None, out: Tensor) -> None:
    matrix = problem.layout.unpack(buffer)
    with autocast_off():
        if problem.route.has_zero_point:
            sums = _unrounded(problem.geometry, _on_levels(x, matrix.extras["input_range"]), matrix)
        elif problem.route.largest is None:
            sums = _unrounded(problem.geometry, x, matrix)
        else:
            sums = _by_patches(problem, x, matrix)
    out.copy_(sums if bias is None else sums + bias.view(-1, *[1] * (out.dim() - 2)))


def build(problem: ConvProblem) -> ConvKernel:
    return partial(run, problem)
