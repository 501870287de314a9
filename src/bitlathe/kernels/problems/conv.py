"""What the convolution kernels are asked, and how they are called.

Callers have validated everything: tensors are dense, on one device and not empty.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe.formats.blocked import LAYOUTS, Form, Layout
from bitlathe.formats.names import dtype_name
from bitlathe.formats.panels import Panels
from bitlathe.formats.routes import BYTE_LIMIT, Route
from bitlathe.formats.weights import FLOAT_DTYPES, WeightFormat
from bitlathe.kernels.problems.geometry import Geometry


@dataclass(frozen=True)
class ConvProblem:
    """Images and a quantized filter, which is the matrix `[all outputs, taps * inputs]`."""

    geometry: Geometry
    weights: WeightFormat
    route: Route
    automatic: bool  # the user named no route, so any arithmetic as accurate will do
    dtype: torch.dtype  # of the input, the bias and the output
    device: str
    channels_last: bool  # both the input and the output
    # Within a compiled plan the two images may differ, and either may be int8 codes.
    out_dtype: torch.dtype | None = None
    hybrid: bool = False  # the output is channels-last although the input is not
    filter_dtype: torch.dtype | None = None  # if the filter is a plain matrix of floats

    @property
    def takes_codes(self) -> bool:
        """Whether it rounds every input alike, to a byte, so that the layer before may do that."""
        in_bytes = self.route.limit == BYTE_LIMIT and self.route.has_row_scale
        return in_bytes and self.weights.static and not self.weights.is_refined

    @property
    def layout(self) -> Panels:
        return Panels(self.weights, (self.geometry.output_shape[1], self.geometry.columns))

    def __str__(self) -> str:
        result = f" into {dtype_name(self.out_dtype)}" if self.out_dtype else ""
        weights = dtype_name(self.filter_dtype) if self.filter_dtype else self.weights
        return (
            f"{self.geometry}, {'hybrid, ' * self.hybrid}{dtype_name(self.dtype)}{result} "
            f"x {weights}, route {self.route.name}, on {self.device}"
        )


# (x, the weight's buffer, bias, out)
ConvKernel = Callable[[Tensor, Tensor, Tensor | None, Tensor], None]


ACTIVATIONS = ("identity", "relu", "h_swish", "sigmoid")
# What the image and the filter hold: the type of the output, and that of the bias.
RESULTS = {
    **{dtype_name(dtype): (dtype, dtype) for dtype in FLOAT_DTYPES},
    "qint8": (torch.int8, torch.int32),
    "int8": (torch.int16, torch.int16),
}


@dataclass(frozen=True)
class Conv2dProblem:
    """An image and a filter of one type, in a layout, with a fused bias and activation."""

    geometry: Geometry
    layout: str
    form: Form
    filter_shape: tuple[int, ...]
    type: str  # a key of RESULTS
    activation: str
    flip: bool
    full_bias: bool  # one for every output element, not every channel
    device: str

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        """Of the input and the output."""
        return LAYOUTS["nchw" if self.form == "hybrid" else self.layout], LAYOUTS[self.layout]

    def plain_filter(self, filter: Tensor) -> Tensor:
        """What torch's convolution would take in its place."""
        plain = LAYOUTS[self.layout].plain_filter(filter, self.form)
        return plain.flip(2, 3) if self.flip else plain

    def __str__(self) -> str:
        return (
            f"{self.geometry}, {self.type} in {self.layout} with a {'flipped ' * self.flip}"
            f"{self.form} filter, then {self.activation}, on {self.device}"
        )


class Scales(NamedTuple):
    """Of a qint8 convolution. Both are F32 values."""

    sums: float = 1.0
    output: float = 1.0


# (x, filter, bias, out, scales)
Conv2dKernel = Callable[[Tensor, Tensor, Tensor | None, Tensor, Scales], None]
