"""torch's convolutions on a quantized filter: the layers, and the functions they call."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import functional

from bitlathe.compat.torch import padding_edges
from bitlathe.formats.default import Use
from bitlathe.formats.filters import filter_axes, groups_to_columns, groups_to_rows
from bitlathe.nn._functions import _is_activation
from bitlathe.nn._layers import _QuantizedLayer
from bitlathe.nn._weight import Arrangement, QuantizedWeight, handles_function
from bitlathe.ops._conv_settings import Settings, Sizes, per_axis
from bitlathe.ops._convolution import convolution, traced_convolution

CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_AXES = {(n, kind): filter_axes(n + 2, kind) for n in (1, 2, 3) for kind in (False, True)}


@dataclass(frozen=True)
class FilterArrangement(Arrangement):
    """The matrix of `formats/filters.py`. Pickles name this class."""

    groups: int  # that move from the inputs to the outputs: only a transposed filter has several

    @property
    def use(self) -> Use:
        is_dense = self.shape[self.axes[-1]] > self.groups
        return Use("transposed filter" if self.axes[0] else "filter", self.shape[2:], is_dense)

    def to_stored(self, weight: Tensor) -> Tensor:
        return groups_to_rows(weight.permute(self.axes), self.groups).reshape(self.stored)

    def to_logical(self, stored: Tensor) -> Tensor:
        rows = stored.unflatten(1, (-1, self.shape[self.axes[-1]] // self.groups))
        weight = super().to_logical(groups_to_columns(rows, self.groups))
        # With channels-last strides it would make torch's outputs channels-last too.
        return weight.clone(memory_format=torch.contiguous_format)

    def permuted(self, order: list[int]) -> Arrangement:
        plain = super().permuted(order)
        return replace(self, shape=plain.shape, axes=plain.axes)


def arrange_filter(layer: Any, shape: tuple[int, ...]) -> Arrangement:
    groups = layer.groups if layer.transposed else 1
    axes = filter_axes(len(shape), layer.transposed)
    rows = shape[axes[0]] * groups
    stored = rows, math.prod(shape) // max(rows, 1)
    return FilterArrangement(shape, axes, stored, groups)


def _is_filter(weight: Any, rank: int, groups: int, transposed: bool) -> bool:
    """Whether it is quantized, and arranged for this use. Any other use decodes it."""
    if not isinstance(weight, QuantizedWeight):
        return False
    own = weight._arrangement
    if own.axes != _AXES[rank, transposed] or len(own.stored) != 2:
        return False
    return own.stored[0] == (own.shape[1] * groups if transposed else own.shape[0])


def _convolve(x: Any, weight: Any, bias: Tensor | None, settings: Settings) -> Tensor:
    if is_compiling():
        return traced_convolution(x, weight._packed, bias, weight._qweight._description, settings)
    return convolution(x, weight._qweight, bias, settings)


def _teach(rank: int, plain: object, transposed: object) -> None:
    @handles_function(plain)
    def convolve(
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Any:
        if not (_is_filter(weight, rank, groups, False) and _is_activation(input)):
            return NotImplemented
        settings = Settings.of(weight.shape[2:], stride, padding, dilation, groups)
        return _convolve(input, weight, bias, settings)

    @handles_function(transposed)
    def convolve_transposed(
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Any:
        if not (_is_filter(weight, rank, groups, True) and _is_activation(input)):
            return NotImplemented
        settings = Settings.of(weight.shape[2:], stride, padding, dilation, groups)
        return _convolve(input, weight, bias, settings.transpose(output_padding))


_teach(1, functional.conv1d, functional.conv_transpose1d)
_teach(2, functional.conv2d, functional.conv_transpose2d)
_teach(3, functional.conv3d, functional.conv_transpose3d)


class _QuantizedFilter(_QuantizedLayer):
    def _arrange(self) -> Arrangement:
        return arrange_filter(self, tuple(self.weight.shape))


class _QuantizedConv(_QuantizedFilter):
    """Goes straight to the kernel, which pads in every mode as it reads."""

    def forward(self, input: Tensor) -> Tensor:
        if not is_dynamo_compiling() and type(input) is Tensor:
            fields, parameters = vars(self), self._parameters  # a module's attributes are slow
            weight: Any = parameters.get("weight")
            rank, edges = len(fields["kernel_size"]), padding_edges(self)
            if edges and _is_filter(weight, rank, fields["groups"], False) and "bias" in parameters:
                taps = weight._arrangement.shape[2:]
                try:  # read afresh each time, since users change a layer's attributes
                    settings = _checked(taps, *_ATTRIBUTES(fields), tuple(edges))
                except TypeError:  # one of them is a list
                    return super().forward(input)  # type: ignore[no-any-return]
                return convolution(input, weight._qweight, parameters["bias"], settings)
        return super().forward(input)  # type: ignore[no-any-return]


_ATTRIBUTES = itemgetter("stride", "padding", "dilation", "groups", "padding_mode")


@lru_cache(maxsize=1024)
def _checked(
    taps: tuple[int, ...],
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    mode: str,
    edges: tuple[int, ...],
) -> Settings:
    settings = Settings.of(taps, stride, padding, dilation, groups)
    if mode == "zeros":
        return settings
    before, after = (
        per_axis("padding", edges[side::2][::-1], len(taps), least=0) for side in (0, 1)
    )
    return settings._replace(before=before, after=after, padding_mode=mode)


class Conv1d(_QuantizedConv, nn.Conv1d):
    """`torch.nn.Conv1d` with a frozen, quantized filter. It takes `scheme=` too."""


class Conv2d(_QuantizedConv, nn.Conv2d):
    """`torch.nn.Conv2d` with a frozen, quantized filter. It takes `scheme=` too."""


class Conv3d(_QuantizedConv, nn.Conv3d):
    """`torch.nn.Conv3d` with a frozen, quantized filter. It takes `scheme=` too."""


class ConvTranspose1d(_QuantizedFilter, nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d` with a frozen, quantized filter. It takes `scheme=` too."""


class ConvTranspose2d(_QuantizedFilter, nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d` with a frozen, quantized filter. It takes `scheme=` too."""


class ConvTranspose3d(_QuantizedFilter, nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d` with a frozen, quantized filter. It takes `scheme=` too."""
