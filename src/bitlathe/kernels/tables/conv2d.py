"""The candidates for `conv2d`: six first-layer variants, then the general kernels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from bitlathe.dispatch import Candidate, OneOf, Requirement, Table
from bitlathe.jit.targets import TARGETS, Target
from bitlathe.jit.types import I8, TYPE_OF, Type
from bitlathe.kernels.cpu.conv.binding import Launch
from bitlathe.kernels.cpu.conv.direct import Direct, product_for
from bitlathe.kernels.cpu.conv.fused import Fused, as_operand
from bitlathe.kernels.cpu.conv.images import Images
from bitlathe.kernels.cpu.conv.narrow import Narrow
from bitlathe.kernels.cpu.conv.paired import Paired, pays_in_pairs
from bitlathe.kernels.cpu.products import WORDS
from bitlathe.kernels.problems.conv import ACTIVATIONS, RESULTS, Conv2dKernel, Conv2dProblem, Scales
from bitlathe.kernels.problems.geometry import by
from bitlathe.kernels.reference import conv2d as reference
from bitlathe.kernels.requirements import ON_CPU
from bitlathe.kernels.tables.conv import NarrowGroups

Needs = list[Requirement[Conv2dProblem]]


@dataclass(frozen=True)
class FirstLayer:
    """What all hybrid variants need."""

    def objection(self, problem: Conv2dProblem, /) -> str | None:
        geometry, block = problem.geometry, problem.layouts[1].block
        failures = {
            f"groups is {geometry.groups}; needs 1": geometry.groups > 1,
            f"input has {geometry.inputs} channels; needs fewer than {block}": geometry.inputs
            >= block,
            f"dilation is {by(geometry.dilation)}; needs 1": max(geometry.dilation) > 1,
            "filter is flipped; needs flip=False": problem.flip,
            "bias has a value for every element; needs one for each channel": problem.full_bias,
        }
        return next((reason for reason, failed in failures.items() if failed), None)


@dataclass(frozen=True)
class UsualFilter:
    or_pointwise: bool = False

    def objection(self, problem: Conv2dProblem, /) -> str | None:
        filter, stride = problem.geometry.filter, problem.geometry.stride
        if self.or_pointwise and filter == (1, 1):
            return None if stride == (1, 1) else f"stride is {by(stride)}; a 1x1 filter needs 1"
        if filter[0] != filter[1]:
            return f"filter is {by(filter)}; needs a square of 2, 3, 5 or 7"
        if filter[0] not in (2, 3, 5, 7):
            return f"filter is {by(filter)}; needs 2, 3, 5 or 7"
        return None if stride in ((1, 1), (2, 2)) else f"stride is {by(stride)}; needs 1x1 or 2x2"


@dataclass(frozen=True)
class WholeBlocks:
    def objection(self, problem: Conv2dProblem, /) -> str | None:
        outputs, block = problem.geometry.outputs, problem.layouts[1].block
        if outputs % block:
            return f"groups have {outputs} outputs; needs a multiple of {block}"
        return None


@dataclass(frozen=True)
class DefinedActivation:
    def objection(self, problem: Conv2dProblem, /) -> str | None:
        allowed = {"qint8": ACTIVATIONS[:3], "int8": ACTIVATIONS[:2]}.get(problem.type, ACTIVATIONS)
        return OneOf("activation", allowed).objection(problem)


_NO_SIGMOID = OneOf("activation", ("identity", "relu", "h_swish"))
# name: the layout, the type of the image and the filter, and its own conditions
_HYBRID_VARIANTS: dict[str, tuple[str, str, Needs]] = {
    "nchw44_fp32": ("nchw44", "float32", [UsualFilter(), _NO_SIGMOID]),
    "nchw44_int8": ("nchw44", "qint8", [UsualFilter(or_pointwise=True), _NO_SIGMOID]),
    "nchw44_int8_int8_int16": (
        "nchw44",
        "int8",
        [UsualFilter(), OneOf("activation", ("identity",))],
    ),
    "nchw44_int8_dot": ("nchw44_dot", "qint8", [UsualFilter(or_pointwise=True), _NO_SIGMOID]),
    "nchw88": ("nchw88", "float32", []),
    "nchw88_fp16": ("nchw88", "float16", [UsualFilter(), _NO_SIGMOID]),
}


def _types(problem: Conv2dProblem) -> tuple[tuple[Type, Type], Fused]:
    """Those of the input and the output, and the epilogue that joins them."""
    result, bias = (TYPE_OF[dtype] for dtype in RESULTS[problem.type])
    fused = Fused(problem.activation, bias, problem.full_bias)
    return (I8 if result.is_signed else result, result), fused


def _direct(target: Target, problem: Conv2dProblem) -> Conv2dKernel:
    (types, fused), (source, result) = _types(problem), problem.layouts
    product = product_for(target, types[0])
    kind = Paired if product is WORDS and pays_in_pairs(problem.geometry) else Direct
    direct = kind(product, types, (source.block, result.block), fused)
    return _bind(direct, target, problem)


def _narrow(target: Target, problem: Conv2dProblem) -> Conv2dKernel:
    (types, fused), geometry = _types(problem), problem.geometry
    images = Images(types, (problem.layouts[1].block,) * 2, None)
    narrow = Narrow(None, images, geometry.inputs, geometry.outputs, fused)
    return _bind(narrow, target, problem)


def _bind(generator: Direct | Narrow, target: Target, problem: Conv2dProblem) -> Conv2dKernel:
    shape = problem.filter_shape
    offsets = problem.plain_filter(torch.arange(math.prod(shape), device="cpu").view(shape))
    outputs, columns = (
        offsets[:, 0, 0, 0] - offsets[0, 0, 0, 0],
        offsets[0].movedim(0, -1).flatten(),
    )
    pack = generator.packer(target, problem.geometry, outputs.tolist(), columns.tolist())
    launch = Launch.of(generator, target, problem.geometry)

    def run(x: Tensor, filter: Tensor, bias: Tensor | None, out: Tensor, scales: Scales) -> None:
        launch(x, pack(filter), bias, out, as_operand(scales))

    return run


def _generated() -> Iterator[Candidate[Conv2dProblem, Conv2dKernel]]:
    general: Needs = [
        OneOf("type", tuple(n for n in RESULTS if n != "float64")),
        DefinedActivation(),
    ]
    one_layout = OneOf("form", ("plain", "grouped", "depthwise"))
    for target in TARGETS.values():
        direct, narrow = partial(_direct, target), partial(_narrow, target)
        for name, (layout, type, own) in _HYBRID_VARIANTS.items():
            kind = [OneOf("form", ("hybrid",)), OneOf("layout", (layout,)), OneOf("type", (type,))]
            needs: Needs = [ON_CPU, *kind, FirstLayer(), *own]
            yield Candidate(f"conv2d.hybrid.{name}.{target.name}", direct, needs, target)
        needs = [ON_CPU, *general, NarrowGroups(), one_layout]
        yield Candidate(f"conv2d.narrow.{target.name}", narrow, needs, target)
        yield Candidate(
            f"conv2d.general.{target.name}", direct, [ON_CPU, *general, WholeBlocks()], target
        )


CONV2D: Table[Conv2dProblem, Conv2dKernel] = Table(
    "conv2d",
    [*_generated(), Candidate("conv2d.reference", reference.build, [DefinedActivation()])],
    alternatives={"activation": ACTIVATIONS},
)
