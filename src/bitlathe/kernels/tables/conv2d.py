"""The candidates for `conv2d`, and its bias, activation and rounding as an epilogue."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from bitlathe.dispatch import Candidate, OneOf, Requirement, Table
from bitlathe.jit.targets import TARGETS, Target
from bitlathe.jit.types import I8, TYPE_OF, Type
from bitlathe.kernels.cpu.conv.binding import native_call
from bitlathe.kernels.cpu.conv.direct import Direct, product_for
from bitlathe.kernels.cpu.conv.images import Images
from bitlathe.kernels.cpu.conv.narrow import Narrow
from bitlathe.kernels.cpu.conv.output import ConvEpilogue
from bitlathe.kernels.cpu.conv.paired import Paired, pays_in_pairs
from bitlathe.kernels.cpu.products import INT16_PAIRS
from bitlathe.kernels.expressions import Operand, Totals, apply, load, scalar, scalar_bits, to_qint8
from bitlathe.kernels.problems.conv import ACTIVATIONS, RESULTS, Conv2dKernel, Conv2dProblem, Scales
from bitlathe.kernels.reference import conv2d as reference
from bitlathe.kernels.requirements import ON_CPU
from bitlathe.kernels.steps import NativeCall
from bitlathe.kernels.tables.conv import NarrowGroups

Needs = list[Requirement[Conv2dProblem]]


@dataclass(frozen=True)
class PaysInPairs:
    def objection(self, problem: Conv2dProblem, /) -> str | None:
        if not pays_in_pairs(problem.geometry):
            return "pairing saves a fifth of the products only in filters of 5 rows or more"
        return None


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


def _types(problem: Conv2dProblem) -> tuple[Type, Type]:
    """Those of the input and the output."""
    result = TYPE_OF[RESULTS[problem.type][0]]
    return I8 if result.is_signed else result, result


def _epilogue(problem: Conv2dProblem, has_bias: bool) -> ConvEpilogue:
    """Its operands are the scale of the sums, that of the output, and the bias."""
    result, bias_dtype = RESULTS[problem.type]
    bias, total = (
        Operand(3, bias_dtype, 1),
        torch.float32 if result.is_floating_point else torch.int32,
    )
    sums = load(Totals(total)) + load(bias).to(total) if has_bias else load(Totals(total))
    if result == torch.int8:
        real = apply(problem.activation, sums.to(torch.float32) * scalar(1, torch.float32))
        value = to_qint8(real / scalar(2, torch.float32))
    else:  # int16 wraps before the activation sees it
        wrapped = sums.to(result) if result == torch.int16 else sums
        value = apply(problem.activation, wrapped.to(torch.float32))
    return ConvEpilogue(value, frozenset([bias] if problem.full_bias else []))


def _direct(kind: type[Direct], target: Target, problem: Conv2dProblem) -> Conv2dKernel:
    types, (source, result) = _types(problem), problem.layouts
    direct = kind(product_for(target, types[0]), types, (source.block, result.block))
    return _bind(direct, target, problem)


def _narrow(target: Target, problem: Conv2dProblem) -> Conv2dKernel:
    images, geometry = (
        Images(_types(problem), (problem.layouts[1].block,) * 2, None),
        problem.geometry,
    )
    return _bind(Narrow(None, images, geometry.inputs, geometry.outputs), target, problem)


def _bind(generator: Direct | Narrow, target: Target, problem: Conv2dProblem) -> Conv2dKernel:
    shape = problem.filter_shape
    offsets = problem.plain_filter(torch.arange(math.prod(shape), device="cpu").view(shape))
    outputs, columns = (
        offsets[:, 0, 0, 0] - offsets[0, 0, 0, 0],
        offsets[0].movedim(0, -1).flatten(),
    )
    pack = generator.packer(target, problem.geometry, outputs.tolist(), columns.tolist())

    @cache
    def native(has_bias: bool) -> NativeCall:
        kernel = replace(generator, epilogue=_epilogue(problem, has_bias))
        return native_call(kernel, target, problem.geometry, operands=3)

    def run(x: Tensor, filter: Tensor, bias: Tensor | None, out: Tensor, scales: Scales) -> None:
        packed, factors = pack(filter), (scalar_bits(scale, torch.float32) for scale in scales)
        shift = 0 if bias is None else bias.data_ptr()
        native(bias is not None)(x.data_ptr(), packed.data_ptr(), out.data_ptr(), *factors, shift)

    return run


def _generated() -> Iterator[Candidate[Conv2dProblem, Conv2dKernel]]:
    served: Needs = [
        ON_CPU,
        OneOf("type", tuple(n for n in RESULTS if n != "float64")),
        DefinedActivation(),
    ]
    one_layout, of_bytes = (
        OneOf("form", ("plain", "grouped", "depthwise")),
        OneOf("type", ("qint8", "int8")),
    )
    for name, target in TARGETS.items():
        needs = [*served, NarrowGroups(), one_layout]
        yield Candidate(f"conv2d.narrow.{name}", partial(_narrow, target), needs, target)
        # Where multiplying and adding are one instruction, the products saved cost too little.
        if product_for(target, I8) is INT16_PAIRS and "dot4_unsigned" not in target.tiles:
            needs = [*served, WholeBlocks(), of_bytes, PaysInPairs()]
            yield Candidate(
                f"conv2d.paired.{name}", partial(_direct, Paired, target), needs, target
            )
        needs = [*served, WholeBlocks()]
        yield Candidate(f"conv2d.general.{name}", partial(_direct, Direct, target), needs, target)


CONV2D: Table[Conv2dProblem, Conv2dKernel] = Table(
    "conv2d",
    [*_generated(), Candidate("conv2d.reference", reference.build, [DefinedActivation()])],
    alternatives={"activation": ACTIVATIONS},
)
