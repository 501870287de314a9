"""Every kind of number format at one row from memory, and every route at many rows."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

import bitlathe as bl
from bitlathe.bench.accuracy import closeness
from bitlathe.bench.results import MILLISECONDS, Result, against_first
from bitlathe.bench.suites import Options
from bitlathe.bench.timing import median_seconds

STREAMED_SHAPE = (4096, 4096)  # outputs, inputs
STREAMED_BYTES = 128 << 20  # of each format: several times the last-level cache
BATCHED_SHAPE = (128, 768, 3072)  # rows, inputs, outputs

STORAGE = {
    **{name: bl.Scheme(name) for name in ("int2", "int3", "int4", "int5", "int6", "int7", "int8")},
    **{
        name: bl.Scheme(name)
        for name in ("nf4", "fp4", "fp5", "fp6", "fp7", "float7_e4m2fn", "fp8")
    },
    **{f"{name}, codebook": bl.Scheme(name, codebook=True) for name in ("uint4", "uint7")},
    "int4, hadamard, rank 32": bl.Scheme("int4", hadamard=True, svd_rank=32),
}
ROUTED = [
    *(("int8", route) for route in ("int8", "int8_grouped", "int16", "fp8", "fp16", "dequantize")),
    *(("int4", route) for route in ("int8_grouped", "dequantize")),
    *(("nf4", "int8_grouped"), ("fp6", "int16"), ("fp8", "int8"), ("fp8", "fp8"), ("fp16", "fp16")),
]


def run(options: Options) -> Iterator[Result]:
    yield _one_row(4 * options.patience)
    yield _many_rows(3 * options.patience)


def _one_row(seconds: float) -> Result:
    weight, x = torch.randn(STREAMED_SHAPE), torch.randn(1, STREAMED_SHAPE[1])
    floats = [weight.clone() for _ in range(4 * STREAMED_BYTES // weight.nbytes)]
    calls: dict[str, list[Callable[[], Tensor]]] = {
        "torch f32": [partial(linear, x, w) for w in floats]
    }
    for name, scheme in STORAGE.items():
        first = bl.QWeight.from_float(weight, scheme)
        buffers = (first._buffer.clone() for _ in range(STREAMED_BYTES // first.nbytes))
        calls[name] = [partial(bl.ops.linear, x, bl.QWeight(first._header, b)) for b in buffers]
    times = median_seconds({name: partial(_each, own) for name, own in calls.items()}, seconds)
    return against_first(
        "1 x {1} to {0}, for each layer of more than the cache holds".format(*STREAMED_SHAPE),
        MILLISECONDS,
        {name: time / len(calls[name]) for name, time in times.items()},
        {name: closeness(linear(x, weight), own[0]()) for name, own in calls.items()},
    )


def _many_rows(seconds: float) -> Result:
    rows, inputs, outputs = BATCHED_SHAPE
    weight, x = torch.randn(outputs, inputs), torch.randn(rows, inputs)
    calls: dict[str, Callable[[], Tensor]] = {"torch f32": partial(linear, x, weight)}
    for name, route in ROUTED:
        quantized = bl.QWeight.from_float(weight, bl.Scheme(name, matmul=route))
        calls[f"{name}, route {route}"] = partial(bl.ops.linear, x, quantized)
    figures = {name: closeness(linear(x, weight), call()) for name, call in calls.items()}
    work = f"{rows} x {inputs} to {outputs}"
    return against_first(work, MILLISECONDS, median_seconds(calls, seconds), figures)


def _each(calls: list[Callable[[], Tensor]]) -> None:
    for call in calls:
        call()
