"""`conv2d` in plain PyTorch, as its definition reads."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from bitlathe.compat.torch import autocast_off
from bitlathe.formats.qtypes import QINT8, Grid
from bitlathe.kernels.problems.conv import Conv2dKernel, Conv2dProblem, Scales
from bitlathe.kernels.reference.elementwise import encode

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda t: t,
    "relu": torch.relu,
    "h_swish": lambda t: (t * (t + 3).clamp(0, 6)) * (1 / 6),
    "sigmoid": torch.sigmoid,
}


def convolve(
    problem: Conv2dProblem, x: Tensor, filter: Tensor, bias: Tensor | None, scales: Scales
) -> Tensor:
    """The result, perhaps in a wider type. For floats it is differentiable."""
    geometry, (source, result) = problem.geometry, problem.layouts
    exact = x.dtype in (torch.int8, torch.float64)  # float64 holds any sum of byte products
    wide = torch.float64 if exact else torch.float32
    padding = [axis.padding for axis in geometry.axes]
    settings = geometry.stride, padding, geometry.dilation, geometry.groups
    image, weight = source.plain_image(x).to(wide), problem.plain_filter(filter).to(wide)
    with autocast_off():
        plain = functional.conv2d(image, weight, None, *settings)
    sums = result.block_image(plain)
    if bias is not None:
        per_channel = result.image_shape((1, plain.shape[1], 1, 1))
        sums = sums + (bias if problem.full_bias else bias.view(per_channel))
    activate = _ACTIVATIONS[problem.activation]
    if problem.type == "qint8":
        values = activate(sums.round().long().int().float() * scales.sums)
        return encode(values, Grid(QINT8, scales.output))
    return activate(sums.round().long().short() if problem.type == "int8" else sums)


def _run(
    problem: Conv2dProblem,
    x: Tensor,
    filter: Tensor,
    bias: Tensor | None,
    out: Tensor,
    scales: Scales,
) -> None:
    out.copy_(convolve(problem, x, filter, bias, scales))


def build(problem: Conv2dProblem) -> Conv2dKernel:
    return partial(_run, problem)
