"""One int8 Linear layer on every target that this processor has."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

import bitlathe as bl
from bitlathe.bench.accuracy import closeness
from bitlathe.bench.results import MILLISECONDS, Result, against_first
from bitlathe.bench.suites import Options
from bitlathe.bench.timing import median_seconds
from bitlathe.dispatch.isa import REFERENCE, target_objection
from bitlathe.jit.targets import TARGETS

SHAPES = ((128, 768, 3072), (1, 768, 3072))


def run(options: Options) -> Iterator[Result]:
    usable = [name for name, target in TARGETS.items() if target_objection(target) is None]
    for rows, inputs, outputs in SHAPES:
        layer, x = nn.Linear(inputs, outputs), torch.randn(rows, inputs)
        weight = bl.QWeight.from_float(layer.weight)
        works = {"torch f32": partial(layer, x)}
        works |= {name: partial(_on, name, x, weight, layer.bias) for name in (*usable, REFERENCE)}
        yield against_first(
            f"{rows} x {inputs} to {outputs}, int8",
            MILLISECONDS,
            median_seconds(works, 3 * options.patience, settle=True),
            {name: closeness(layer(x), work()) for name, work in works.items()},
        )


def _on(target: str, x: Tensor, weight: bl.QWeight, bias: Tensor) -> Tensor:
    with bl.limit_isa(target):
        return bl.ops.linear(x, weight, bias)
