"""On a GPU: every kind of kernel against the reference, then Linear layers beside torch's bf16."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

import bitlathe as bl
from bitlathe.bench.results import MICROSECONDS, Entry, Result
from bitlathe.bench.suites import Options
from bitlathe.bench.timing import Work, median_seconds
from bitlathe.dispatch.cuda import CUDA
from bitlathe.dispatch.isa import REFERENCE
from bitlathe.dispatch.probation import FAILED
from bitlathe.integrations.extras import require


class Bar(NamedTuple):
    scheme: bl.Scheme
    shape: tuple[int, int, int]  # rows, inputs, outputs
    speed_up: float  # wanted on an H100


INT8, FP8 = bl.Scheme("int8", matmul="int8"), bl.Scheme("fp8", matmul="fp8")
BARS = (
    Bar(INT8, (4096, 4096, 12288), 1.4),
    Bar(FP8, (4096, 4096, 12288), 1.4),
    Bar(bl.Scheme("int8"), (1, 8192, 28672), 1.6),
    Bar(bl.Scheme("int4"), (1, 8192, 28672), 2.5),
)
CHECKED_SCHEMES = (INT8, FP8, bl.Scheme("fp16", matmul="fp16"), bl.Scheme("int4"), bl.Scheme("nf4"))
CHECKED_SHAPE = (1000, 528)  # inputs, outputs
CHECKED_ROWS = (1, 7, 100, 700)  # one count for each way to multiply
DEVICE = CUDA
_LARGEST_ERROR = 0.01  # of the result's norm; rounding to bfloat16 alone gives about 0.002
_CALLS = 20  # for each wait on the card


def run(options: Options) -> Iterator[Result]:
    card = _card()
    errors = {name: max(map(_error, works)) for name, works in _checks()}
    entries = tuple(Entry(name, 100 * error, None) for name, error in errors.items())
    yield Result(f"distance from the reference kernels, on {card}", "%", entries)
    if wrong := [name for name, error in errors.items() if not error <= _LARGEST_ERROR]:
        raise ValueError(f"these kernels are wrong on {card}: {'; '.join(wrong)}")
    entries = tuple(_race(bar, 2 * options.patience) for bar in BARS)
    yield Result(f"Linear beside torch bf16 in CUDA graphs, on {card}", MICROSECONDS.name, entries)


def _card() -> str:
    if not torch.cuda.is_available():
        build = "finds none" if torch.version.cuda else "was built without CUDA"
        raise ValueError(f"this benchmark needs an NVIDIA GPU; torch {torch.__version__} {build}")
    return f"{torch.cuda.get_device_name()} with Triton {require('triton', 'gpu').__version__}"


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def _checks() -> Iterator[tuple[str, list[Callable[[], Tensor]]]]:
    inputs, outputs = CHECKED_SHAPE
    for scheme in CHECKED_SCHEMES:
        weight, bias = bl.QWeight.from_float(_random(outputs, inputs), scheme), _random(outputs)
        works = [partial(bl.ops.linear, _random(n, inputs), weight, bias) for n in CHECKED_ROWS]
        yield f"linear, {scheme.weights}, route {scheme.matmul}", [*works]
    yield "embedding", [partial(bl.ops.embedding, torch.arange(outputs, device=DEVICE), weight)]
    layers = nn.Conv2d(24, 40, 3, padding=1), nn.ConvTranspose2d(24, 40, 3, stride=2)
    ours = [bl.quantize(layer.to(DEVICE, torch.bfloat16), INT8) for layer in layers]
    yield "convolution", [partial(layer, _random(1, 24, 3, 3)) for layer in ours]
    type = bl.QType("qint8", 0.03)
    add = partial(bl.ops.elementwise, "fuse_add_tanh", out_type=type)
    x, y = _random(outputs, 7), _random(7)
    yield "elementwise", [lambda: add(type.quantize(x), type.quantize(y)).dequantize()]


def _error(work: Callable[[], Tensor]) -> float:
    results: list[Tensor] = []
    for choice in bl.explain(lambda: results.append(work())):
        if choice.target != CUDA or any(FAILED in why for why in choice.rejected.values()):
            raise ValueError(f"a GPU kernel was passed over:\n{choice}")
    with bl.limit_isa(REFERENCE):
        expected = work().float()
    return float(((results[0] - expected).norm() / expected.norm()).nan_to_num(torch.inf))


def _race(bar: Bar, seconds: float) -> Entry:
    rows, inputs, outputs = bar.shape
    x, floats = _random(rows, inputs), _random(outputs, inputs)
    ours = partial(bl.ops.linear, x, bl.QWeight.from_float(floats, bar.scheme))
    error = _error(ours)
    eager = {"ours": partial(_repeat, ours), "bf16": partial(_repeat, partial(linear, x, floats))}
    works: dict[str, Work] = {f"eager {name}": work for name, work in eager.items()}
    works |= {name: _recorded(work) for name, work in eager.items()}
    times = median_seconds({name: partial(_wait, work) for name, work in works.items()}, seconds)
    each = {name: time / _CALLS / MICROSECONDS.size for name, time in times.items()}
    figures = {
        "bar": bar.speed_up,
        "eager": each["eager bf16"] / each["eager ours"],
        "error": error,
    }
    name = f"{rows} x {inputs} to {outputs}, {bar.scheme.weights.split('_')[0]}"
    return Entry(name, each["ours"], each["bf16"] / each["ours"], figures)


def _repeat(work: Work) -> None:
    for _ in range(_CALLS):
        work()


def _wait(work: Work) -> None:
    work()
    torch.cuda.synchronize()


def _recorded(work: Work) -> Work:
    """As a CUDA graph, which takes Python's time out of both sides."""
    _wait(work)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay
