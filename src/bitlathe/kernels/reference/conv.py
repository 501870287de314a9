"""A convolution by its route, stated plainly: each patch is a row of a linear layer."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from bitlathe.formats.panels import Panels
from bitlathe.kernels.conv_geometry import Geometry
from bitlathe.kernels.conv_problems import ConvKernel, ConvProblem
from bitlathe.kernels.reference.linear import round_activations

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


def run(problem: ConvProblem, x: Tensor, buffer: Tensor, bias: Tensor | None, out: Tensor) -> None:
    geometry, rank = problem.geometry, len(problem.geometry.axes)
    layout = Panels(problem.weights, (geometry.groups * geometry.outputs, geometry.columns))
    matrices = layout.unpack(buffer).values().unflatten(0, (geometry.groups, -1))
    view, results = patches(x, geometry), out.movedim(1, -1)
    lines = max(1, _GATHERED_AT_ONCE // view[:, 0].numel())
    with torch._C._DisableAutocast():
        for some, own in zip(view.split(lines, 1), results.split(lines, 1), strict=True):
            taps = some.flip(list(range(-rank - 1, -1))) if geometry.transposed else some
            rows = round_activations(taps.flatten(-rank - 1), problem.route)
            sums = torch.einsum("...gk,gok->...go", rows, matrices.to(rows.dtype)).flatten(-2)
            own.copy_(sums if bias is None else sums + bias)


def build(problem: ConvProblem) -> ConvKernel:
    return partial(run, problem)
