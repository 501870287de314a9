"""One Linear layer: many rows, one row from memory, and the cost of a call."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial

import torch
from torch import Tensor, nn

import bitlathe as bl
from bitlathe.bench import peers
from bitlathe.bench.accuracy import closeness
from bitlathe.bench.results import (
    GIGABYTES_PER_SECOND,
    MICROSECONDS,
    MILLISECONDS,
    Result,
    Unit,
    against_first,
)
from bitlathe.bench.suites import SCHEMES, Options
from bitlathe.bench.timing import median_seconds

SHAPES = ((128, 768, 3072), (128, 3072, 768), (128, 576, 1536), (100, 1000, 1000))
TINY_SHAPE = (1, 64, 64)
STREAMED_SHAPE = (4096, 4096)  # inputs, outputs
STREAMED_BYTES = 512 << 20  # many times the last-level cache of a desktop or a server's share


def run(options: Options) -> Iterator[Result]:
    for shape in SHAPES:
        yield _one_layer(shape, MILLISECONDS, 2 * options.patience)
    yield _from_memory(3 * options.patience)
    yield _one_layer(TINY_SHAPE, MICROSECONDS, options.patience)


def _one_layer(shape: tuple[int, int, int], unit: Unit, seconds: float) -> Result:
    rows, inputs, outputs = shape
    layer, x = nn.Linear(inputs, outputs), torch.randn(rows, inputs)
    ours = {scheme: bl.quantize(deepcopy(layer), scheme) for scheme in SCHEMES}
    return peers.race(f"{rows} x {inputs} to {outputs}", unit, layer, x, ours, seconds)


def _from_memory(seconds: float) -> Result:
    """Like a model's decode step: one row through so many layers that none stays in the cache."""
    inputs, outputs = STREAMED_SHAPE
    weight, x = torch.randn(outputs, inputs), torch.randn(1, inputs)
    plain = torch.ones(STREAMED_BYTES // 4)
    works: dict[str, Callable[[], object]] = {"torch.sum": plain.sum}
    sizes, figures = {"torch.sum": plain.nbytes}, {}
    for scheme in SCHEMES:
        name, first = f"bitlathe {scheme}", bl.QWeight.from_float(weight, scheme)
        copies = [
            bl.QWeight(first._header, first._buffer.clone())
            for _ in range(STREAMED_BYTES // first.nbytes)
        ]
        works[name] = partial(_through_each, x, copies)
        sizes[name] = len(copies) * first.nbytes
        figures[name] = closeness(x @ weight.T, bl.ops.linear(x, first))
    times = median_seconds(works, seconds)
    return against_first(
        f"1 x {inputs} to {outputs}, through {STREAMED_BYTES >> 20} MiB of weights",
        GIGABYTES_PER_SECOND,
        {name: sizes[name] / time for name, time in times.items()},
        figures,
    )


def _through_each(x: Tensor, weights: list[bl.QWeight]) -> None:
    for weight in weights:
        bl.ops.linear(x, weight)
