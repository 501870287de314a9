"""What the convolution kernels are asked, and how they are called.

Callers have validated everything: tensors are dense, on one device and not empty.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from bitlathe.formats.names import dtype_name
from bitlathe.formats.routes import Route
from bitlathe.formats.weights import WeightFormat
from bitlathe.kernels.conv_geometry import Geometry


@dataclass(frozen=True)
class ConvProblem:
    """Float images and a quantized filter, which is the matrix `[all outputs, taps * inputs]`."""

    geometry: Geometry
    weights: WeightFormat
    route: Route
    automatic: bool  # the user named no route, so any arithmetic as accurate will do
    dtype: torch.dtype  # of the input, the bias and the output
    device: str
    channels_last: bool  # both the input and the output

    def __str__(self) -> str:
        return (
            f"{self.geometry}, {dtype_name(self.dtype)} x {self.weights}, "
            f"route {self.route.name}, on {self.device}"
        )


# (x, the weight's buffer, bias, out)
ConvKernel = Callable[[Tensor, Tensor, Tensor | None, Tensor], None]
