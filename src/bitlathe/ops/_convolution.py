"""torch's convolutions, plain and transposed, on a quantized filter.

The output is channels-last if the input is, and otherwise contiguous.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import pad

from bitlathe.compat.torch import is_any_autocast_enabled
from bitlathe.dispatch import ISA_LIMIT, Choice, record
from bitlathe.formats.filters import as_filter
from bitlathe.kernels.problems.conv import ConvKernel, ConvProblem
from bitlathe.kernels.problems.geometry import Geometry
from bitlathe.kernels.tables.conv import CONV, settle_conv_route
from bitlathe.ops._conv_settings import Settings, per_axis
from bitlathe.ops._operands import (
    autocast,
    is_observed,
    is_plain,
    is_transformed,
    readable,
    require_device,
)
from bitlathe.ops._qweight import QWeight
from bitlathe.ops._registry import DEQUANTIZE_OP, define, header_of, weight_of

_REMEMBERED_SHAPES = 32  # for each weight
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def convolution(x: Tensor, weight: QWeight, bias: Tensor | None, settings: Settings) -> Tensor:
    """`weight` is the matrix of `formats/filters.py`. Gradients reach `x` and the bias."""
    if (
        is_dynamo_compiling()
        or is_any_autocast_enabled()
        or is_observed()
        or not (x.dim() == len(settings.taps) + 2 and is_plain(x, _CHANNELS_LAST.get(x.dim())))
        or not (bias is None or (is_plain(bias) and bias.dtype is x.dtype))
    ):
        return traced_convolution(x, weight._buffer, bias, weight._description, settings)
    if is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        x, settings = _evenly_padded(x, settings)
        return _Recorded.apply(x, weight, bias, settings)  # type: ignore[no-any-return,no-untyped-call]
    return _run(x, weight, bias, settings)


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
    bias = None if bias is None else bias.to(x.dtype)
    if not is_dynamo_compiling() and is_transformed():
        weight = _float_filter(buffer, description, settings, x.dtype)
        return torch.convolution(x, weight, bias, *_torch_arguments(settings))
    out: Tensor = CONVOLUTION_OP(
        x, buffer, bias, description, settings.taps, *_torch_arguments(settings)
    )
    return out


def _memory_format(x: Tensor) -> torch.memory_format:
    if x.dim() in _CHANNELS_LAST and x.stride(1) == 1 and not x.is_contiguous():
        return _CHANNELS_LAST[x.dim()]
    return torch.contiguous_format


def _evenly_padded(x: Tensor, settings: Settings) -> tuple[Tensor, Settings]:
    """Pad beforehand unless it is with zeros and alike on both sides, as torch's gradient needs."""
    mode, taps, none = settings.padding_mode, settings.taps, (0,) * len(settings.taps)
    if settings.transposed or (mode == "zeros" and settings.before == settings.after):
        return x, settings
    pairs = zip(settings.before[::-1], settings.after[::-1], strict=True)
    padded = pad(x, [edge for pair in pairs for edge in pair], mode.replace("zeros", "constant"))
    unpadded = Settings(taps, settings.stride, none, none, settings.dilation, settings.groups)
    return padded.contiguous(memory_format=_memory_format(x)), unpadded


def _run(x: Tensor, weight: QWeight, bias: Tensor | None, settings: Settings) -> Tensor:
    """For dense tensors of one type. All that is left to check follows from the key."""
    tensors = x.shape, x.stride(), x.dtype, x.device, bias is None or (bias.shape, bias.device)
    key = (tensors, settings, ISA_LIMIT.get())
    prepared = weight._prepared.get(key)
    if prepared is None:
        if len(weight._prepared) >= _REMEMBERED_SHAPES:
            weight._prepared.clear()
        prepared = weight._prepared[key] = _prepare(x, weight, bias, settings)
    choice, kernel, shape, strides = prepared
    record(choice)
    out = x.new_empty_strided(shape, strides)
    if shape[0]:
        kernel(x, weight._buffer, bias, out)
    return out


def _prepare(
    x: Tensor, weight: QWeight, bias: Tensor | None, settings: Settings
) -> tuple[Choice, ConvKernel, tuple[int, ...], tuple[int, ...]]:
    geometry = _geometry(x, weight._header.shape, weight.device, bias, settings)
    format, device, name = weight._header.format, weight.device.type, weight.scheme.matmul
    route, order = settle_conv_route(name, format, device, geometry), _memory_format(x)
    last = order != torch.contiguous_format
    choice, kernel = CONV.choose(
        ConvProblem(geometry, format, route, name == "auto", x.dtype, device, last)
    )
    shape = geometry.output_shape
    return choice, kernel, shape, torch.empty(shape, device="meta", memory_format=order).stride()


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


def _float_filter(buffer: Tensor, text: str, settings: Settings, dtype: torch.dtype) -> Tensor:
    matrix = DEQUANTIZE_OP(buffer, text, dtype)
    return as_filter(matrix, settings.taps, settings.groups, settings.transposed)


def _gradients(ctx: Any, dy: Tensor, buffer: Tensor) -> tuple[Tensor | None, ...]:
    """For the arguments (x, weight, bias). Rounding the activations counts as the identity."""
    dx = dbias = None
    if ctx.needs_input_grad[0]:
        weight = _float_filter(buffer, ctx.description, ctx.settings, dy.dtype)
        x, wanted = dy.new_zeros(1).expand(ctx.shape), (True, False, False)  # only its shape counts
        arguments = _torch_arguments(ctx.settings)
        dx = torch.ops.aten.convolution_backward(dy, x, weight, None, *arguments, wanted)[0]
    if ctx.needs_input_grad[2]:
        dbias = dy.sum([0, *range(2, dy.dim())])
    return dx, None, dbias, *[None] * (len(ctx.needs_input_grad) - 3)


class _Recorded(Function):
    """`_run` with a backward pass, at less cost than the operator."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: QWeight, bias: Any, settings: Settings) -> Tensor:
        ctx.buffer, ctx.description = weight._buffer, weight._description
        ctx.shape, ctx.settings = x.shape, settings
        return _run(x, weight, bias, settings)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, dy, ctx.buffer)


def _run_op(x: Tensor, buffer: Tensor, bias: Tensor | None, description: str, *rest: Any) -> Tensor:
    if _memory_format(x) == torch.contiguous_format:
        x = readable("input", x)
    else:
        x = readable("input", x.movedim(1, -1)).movedim(-1, 1)
    bias = None if bias is None else readable("bias", bias).to(x.dtype)
    return _run(x, weight_of(buffer, description), bias, _settings(*rest))


def _allocate(
    x: Tensor, buffer: Tensor, bias: Tensor | None, description: str, *rest: Any
) -> Tensor:
    geometry = _geometry(x, header_of(description).shape, buffer.device, bias, _settings(*rest))
    options = {"dtype": x.dtype, "device": x.device, "memory_format": _memory_format(x)}
    return torch.empty(geometry.output_shape, **options)  # type: ignore[call-overload,no-any-return]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, buffer, _, ctx.description, *rest = inputs
    ctx.shape, ctx.settings = x.shape, _settings(*rest)
    ctx.save_for_backward(buffer)


def _run_batched(info: Any, axes: tuple[Any, ...], x: Tensor, *rest: Any) -> tuple[Tensor, int]:
    """The rule for `vmap`: a batch of inputs is only more samples."""
    if axes[0] is None or axes[1] is not None or axes[2] is not None:
        raise NotImplementedError("vmap over a quantized convolution can batch only its input")
    samples = x.movedim(axes[0], 0)
    return CONVOLUTION_OP(samples.flatten(0, 1), *rest).unflatten(0, samples.shape[:2]), 0


CONVOLUTION_OP = define(
    "convolution(Tensor x, Tensor weight, Tensor? bias, str description, int[] taps, int[] stride, "
    "int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups) -> Tensor",
    _run_op,
    _allocate,
)
torch.library.register_autograd(
    CONVOLUTION_OP, lambda ctx, dy: _gradients(ctx, dy, *ctx.saved_tensors), setup_context=_remember
)
torch.library.register_vmap(CONVOLUTION_OP, _run_batched)
