"""Single convolutions: the layers of a ResNet and a MobileNet, and the first-layer kernels."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import bitlathe as bl
from bitlathe.bench.accuracy import closeness
from bitlathe.bench.results import MICROSECONDS, Result, Unit, against_first
from bitlathe.bench.suites import Options
from bitlathe.bench.timing import median_seconds

# inputs, outputs, filter, stride, groups, the image's side
LAYERS = (
    *((n, n, 3, 1, 1, 3584 // n) for n in (64, 128, 256, 512)),
    (128, 128, 3, 2, 1, 56),
    *((n, 4 * n, 1, 1, 1, 3584 // n) for n in (64, 128, 256, 512)),
    *((4 * n, n, 1, 1, 1, 3584 // n) for n in (64, 128, 256, 512)),
    (32, 32, 3, 1, 32, 112),
    (96, 96, 3, 2, 96, 112),
    (144, 144, 3, 1, 144, 56),
    (384, 384, 3, 1, 384, 14),
)
FIRST_LAYER_SIDE = 224


def run(options: Options) -> Iterator[Result]:
    for layer in LAYERS:
        yield _one_layer(*layer, seconds=options.patience)
    yield _first_layer(3 * options.patience)


def _one_layer(
    inputs: int, outputs: int, taps: int, stride: int, groups: int, side: int, seconds: float
) -> Result:
    layer = nn.Conv2d(inputs, outputs, taps, stride, taps // 2, groups=groups)
    x = torch.randn(1, inputs, side, side)
    kind = f"{'depthwise ' * (groups > 1)}{taps}x{taps}{' stride 2' * (stride == 2)}"
    work = f"{kind}, {inputs} to {outputs} on {side}x{side}"
    return both_formats(work, MICROSECONDS, layer, bl.quantize(layer), x, seconds)


def both_formats(
    work: str, unit: Unit, model: nn.Module, ours: nn.Module, x: Tensor, seconds: float
) -> Result:
    """A float model and its quantized twin, on a contiguous image and a channels-last one."""
    last = x.contiguous(memory_format=torch.channels_last)
    model_last = copy.deepcopy(model).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    calls = {
        "torch f32": partial(model, x),
        "torch f32, channels-last": partial(model_last, last),
        "bitlathe int8": partial(ours, x),
        "bitlathe int8, channels-last": partial(ours, last),
    }
    expected = model(x)
    figures = {name: closeness(expected, call()) for name, call in calls.items()}
    return against_first(work, unit, median_seconds(calls, seconds), figures)


def _first_layer(seconds: float) -> Result:
    x, w = torch.randn(1, 3, FIRST_LAYER_SIDE, FIRST_LAYER_SIDE), torch.randn(64, 3, 7, 7)
    expected = functional.conv2d(x, w, stride=2, padding=3)
    x_type, w_type, out_type = (bl.QType.from_range("qint8", t) for t in (x, w, expected))
    convolve = partial(bl.ops.conv2d, stride=2, padding=3, layout="nchw44")
    calls: dict[str, Callable[[], Any]] = {}
    filter: Any
    for name, image, filter, own in (
        ("f32", x, w, convolve),
        ("int8", x_type.quantize(x), w_type.quantize(w), partial(convolve, out_type=out_type)),
    ):
        hybrid, dense = (bl.ops.filter_to_layout(f, "nchw44") for f in (filter, _padded(filter)))
        calls[f"hybrid {name}"] = partial(own, image, hybrid)
        calls[f"{name}, converting the layout first"] = partial(_converting, own, image, dense)
    figures = {name: closeness(expected, _plain(call())) for name, call in calls.items()}
    calls = {"torch f32": partial(functional.conv2d, x, w, stride=2, padding=3), **calls}
    work = f"7x7 stride 2, 3 to 64 on {FIRST_LAYER_SIDE}x{FIRST_LAYER_SIDE}, in nchw44"
    return against_first(work, MICROSECONDS, median_seconds(calls, seconds), figures)


def _converting(convolve: Callable[..., Any], image: Any, filter: Any) -> Any:
    return convolve(bl.ops.to_layout(_padded(image), "nchw44"), filter)


def _padded(operand: Any) -> Any:
    """With a fourth channel of zeros."""
    if isinstance(operand, bl.QTensor):
        return bl.QTensor(_padded(operand.codes), operand.qtype)
    return functional.pad(operand, (0, 0, 0, 0, 0, 1))


def _plain(result: Any) -> Tensor:
    floats: Tensor = result.dequantize() if isinstance(result, bl.QTensor) else result
    return bl.ops.from_layout(floats, "nchw44")
