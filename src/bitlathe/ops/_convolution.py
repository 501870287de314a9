"""torch's convolutions, plain and transposed, on a quantized filter.

The output is channels-last if the input is, and otherwise contiguous.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import pad

from bitlathe.dispatch import Choice
from bitlathe.formats.filters import as_filter
from bitlathe.kernels.problems.conv import ConvProblem
from bitlathe.kernels.problems.geometry import Geometry
from bitlathe.kernels.tables.conv import CONV, settle_conv_route
from bitlathe.ops._conv_settings import Settings, per_axis
from bitlathe.ops._layer_operator import Launch, LayerOperator
from bitlathe.ops._operands import allocator, autocast, require_device
from bitlathe.ops._qweight import QWeight
from bitlathe.ops._registry import DEQUANTIZE_OP, header_of


def convolution(x: Tensor, weight: QWeight, bias: Tensor | None, settings: Settings) -> Tensor:
    """`weight` is the matrix of `formats/filters.py`. Gradients reach `x` and the bias."""
    if is_dynamo_compiling() or x.dim() != len(settings.taps) + 2:
        return traced_convolution(x, weight._buffer, bias, weight._description, settings)
    if x.requires_grad and is_grad_enabled():
        x, settings = _evenly_padded(x, settings)
    return _CONVOLUTION.apply(x, weight, bias, settings)


def traced_convolution(
    x: Tensor, buffer: Tensor, bias: Tensor | None, description: str, settings: Settings
) -> Tensor:
    """`convolution` as one node of a graph. It takes any input that torch would."""
    rank = len(settings.taps)
    if x.dim() == rank + 1:
        return traced_convolution(x[None], buffer, bias, description, settings)[0]
    if x.dim() != rank + 2:
        raise ValueError(
            f"the input has shape {list(x.shape)}; it needs {rank + 1} or {rank + 2} axes"
        )
    x, settings = _evenly_padded(autocast(x), settings)
    rest = settings.taps, *_torch_arguments(settings)
    return _CONVOLUTION.traced(x, buffer, bias, description, *rest)


class _Convolution(LayerOperator):
    other_orders: ClassVar = {4: torch.channels_last, 5: torch.channels_last_3d}

    def settings(self, *rest: Any) -> Settings:
        return _settings(*rest)

    def unusual(self, tensors: Sequence[Any], details: Any) -> Tensor:
        (x, bias, *_), (weight, settings) = (*tensors, None), details
        return traced_convolution(x, weight._buffer, bias, weight._description, settings)

    def choose(
        self, x: Tensor, weight: QWeight, bias: Tensor | None, settings: Settings
    ) -> tuple[Choice, Launch]:
        geometry = _geometry(x, weight._header.shape, weight.device, bias, settings)
        format, device, name = weight._header.format, weight.device.type, weight.scheme.matmul
        route, order = settle_conv_route(name, format, device, geometry), self.memory_format(x)
        last, shape = order != torch.contiguous_format, geometry.output_shape
        choice, kernel = CONV.choose(
            ConvProblem(geometry, format, route, name == "auto", x.dtype, device, last)
        )
        strides = torch.empty(shape, device="meta", memory_format=order).stride()
        allocate = allocator(shape, strides, x.dtype, x.device)

        def launch(x: Tensor, buffer: Tensor, bias: Tensor | None) -> Tensor:
            out = allocate()
            if shape[0]:
                kernel(x, buffer, bias, out)
            return out

        return choice, launch

    def allocate(
        self, x: Tensor, buffer: Tensor, bias: Any, description: str, *rest: Any
    ) -> Tensor:
        geometry = _geometry(x, header_of(description).shape, buffer.device, bias, _settings(*rest))
        shape, order = geometry.output_shape, self.memory_format(x)
        return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=order)

    def in_float(
        self, x: Tensor, matrix: Tensor, bias: Tensor | None, settings: Settings
    ) -> Tensor:
        return torch.convolution(x, _filter(matrix, settings), bias, *_torch_arguments(settings))

    def input_gradient(
        self, dy: Tensor, buffer: Tensor, description: str, shape: torch.Size, settings: Settings
    ) -> Tensor:
        matrix = DEQUANTIZE_OP(buffer, description, dy.dtype)
        x, wanted = dy.new_zeros(1).expand(shape), (True, False, False)  # only its shape counts
        arguments = dy, x, _filter(matrix, settings), None, *_torch_arguments(settings), wanted
        return torch.ops.aten.convolution_backward(*arguments)[0]  # type: ignore[no-any-return]

    def bias_gradient(self, dy: Tensor, description: str) -> Tensor:
        return dy.sum([0, *range(2, dy.dim())])

    def on_batch(self, x: Tensor, axis: int, *others: Any) -> tuple[Tensor, int]:
        samples = x.movedim(axis, 0)
        return self.op(samples.flatten(0, 1), *others).unflatten(0, samples.shape[:2]), 0


_CONVOLUTION = _Convolution(
    "convolution",
    ", int[] taps, int[] stride, int[] padding, int[] dilation, bool transposed, "
    "int[] output_padding, int groups",
)


def _evenly_padded(x: Tensor, settings: Settings) -> tuple[Tensor, Settings]:
    """Pad beforehand unless it is with zeros and alike on both sides, as torch's gradient needs."""
    mode, taps, none = settings.padding_mode, settings.taps, (0,) * len(settings.taps)
    if settings.transposed or (mode == "zeros" and settings.before == settings.after):
        return x, settings
    pairs = zip(settings.before[::-1], settings.after[::-1], strict=True)
    padded = pad(x, [edge for pair in pairs for edge in pair], mode.replace("zeros", "constant"))
    unpadded = Settings(taps, settings.stride, none, none, settings.dilation, settings.groups)
    return padded.contiguous(memory_format=_CONVOLUTION.memory_format(x)), unpadded


def _geometry(
    x: Tensor,
    matrix: tuple[int, ...],
    device: torch.device,
    bias: Tensor | None,
    settings: Settings,
) -> Geometry:
    taps, groups = math.prod(settings.taps), settings.groups
    if (
        len(matrix) != 2
        or matrix[0] % groups
        or matrix[1] % taps
        or x.dim() != len(settings.taps) + 2
    ):
        raise ValueError(
            f"a weight of shape {list(matrix)} is no filter of {taps} taps in {groups} groups "
            f"for an input of shape {list(x.shape)}"
        )
    require_device("input", x, device)
    if bias is not None:
        require_device("bias", bias, device)
        if bias.shape != matrix[:1]:
            raise ValueError(f"the bias has shape {list(bias.shape)}; it must be [{matrix[0]}]")
    return settings.geometry(x.shape, matrix[1] // taps, matrix[0] // groups)


def _torch_arguments(settings: Settings) -> tuple[Any, ...]:
    """Those of `torch.convolution`, after its tensors."""
    sizes = settings.stride, settings.before, settings.dilation
    return *sizes, settings.transposed, settings.output_padding, settings.groups


def _settings(taps: Sequence[int], *arguments: Any) -> Settings:
    stride, padding, dilation, transposed, output_padding, groups = arguments
    settings = Settings.of(per_axis("filter", taps, len(taps)), stride, padding, dilation, groups)
    return settings.transpose(output_padding) if transposed else settings


def _filter(matrix: Tensor, settings: Settings) -> Tensor:
    return as_filter(matrix, settings.taps, settings.groups, settings.transposed)
