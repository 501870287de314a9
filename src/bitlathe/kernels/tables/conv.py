"""The candidates for convolutions with quantized filters."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from bitlathe.dispatch import Candidate, OneOf, Requirement, Table
from bitlathe.formats.panels import BLOCK, PANEL
from bitlathe.formats.routes import ROUTES, STATIC_BYTES, Route
from bitlathe.formats.weights import FLOAT_DTYPES, WeightFormat
from bitlathe.jit.targets import TARGETS, Target
from bitlathe.jit.types import F32, TYPE_OF
from bitlathe.kernels.cpu.conv.binding import Generator, native_call
from bitlathe.kernels.cpu.conv.images import Images
from bitlathe.kernels.cpu.conv.in_bytes import MOST_COLUMNS, InBytes, needs_gathering
from bitlathe.kernels.cpu.conv.narrow import Narrow, is_narrow
from bitlathe.kernels.cpu.conv.output import UNCHANGED, ConvEpilogue
from bitlathe.kernels.cpu.conv.patches import Patches
from bitlathe.kernels.cpu.conv.winograd import Winograd
from bitlathe.kernels.cpu.products import (
    BOUNDED_BYTES,
    FLOATS,
    INT16_PAIRS,
    UNSIGNED_INPUTS,
    Arithmetic,
    Product,
    products_of,
)
from bitlathe.kernels.cpu.sources import Strided, plain_arithmetic
from bitlathe.kernels.expressions import Operand, Totals, load
from bitlathe.kernels.gpu import candidates as gpu
from bitlathe.kernels.problems.conv import Conv2dProblem, ConvKernel, ConvProblem
from bitlathe.kernels.problems.geometry import Geometry, by
from bitlathe.kernels.problems.linear import LookupProblem
from bitlathe.kernels.reference import conv as reference
from bitlathe.kernels.requirements import F32_OR_HALF, ON_CPU, ExactWith
from bitlathe.kernels.steps import NativeCall
from bitlathe.kernels.tables.linear import settle_route
from bitlathe.kernels.tables.lookup import DEQUANTIZE


@dataclass(frozen=True)
class NarrowGroups:
    def objection(self, problem: ConvProblem | Conv2dProblem, /) -> str | None:
        if not is_narrow(problem.geometry):
            return "needs groups of 1, 2, 4 or 8 outputs, and of no more inputs than that"
        return None


@dataclass(frozen=True)
class SuitsWinograd:
    has_byte_dot: bool

    def objection(self, problem: ConvProblem, /) -> str | None:
        if self.has_byte_dot and problem.takes_codes:
            return "bytes multiply twice as fast here as the words that transformed tiles need"
        named = f"route {problem.route.name} rounds patches, not transformed tiles"
        unsuited = _against_winograd(problem.geometry, problem.weights)
        is_exact = _images(problem).in_codes
        return unsuited or (None if problem.automatic or is_exact else named)


@dataclass(frozen=True)
class SuitsBytes:
    def objection(self, problem: ConvProblem, /) -> str | None:
        geometry = problem.geometry
        if not (_images(problem).in_codes and problem.weights.bounded):
            return "needs static int8, in a plan that gives or takes the codes"
        if geometry.transposed or geometry.columns > MOST_COLUMNS:
            return f"needs at most {MOST_COLUMNS} inputs for each output, not transposed"
        if geometry.groups > 1 and geometry.outputs % PANEL:
            return f"needs groups' outputs in multiples of {PANEL}"
        return None


def _against_winograd(geometry: Geometry, weights: WeightFormat) -> str | None:
    if geometry.filter not in ((3, 3), (1, 3, 3)):
        return f"filter is {by(geometry.filter)}; needs 3x3"
    if geometry.transposed or max(*geometry.stride, *geometry.dilation) > 1:
        return "needs stride and dilation 1, not transposed"
    if not weights.is_plain or weights.group or weights.offset:
        return f"weights are {weights}; needs plain signed codes with a scale for each output"
    if geometry.inputs % BLOCK or (geometry.groups > 1 and geometry.outputs % (4 * PANEL)):
        return f"needs inputs in multiples of {BLOCK}, and groups' outputs of {4 * PANEL}"
    return None


def _images(problem: ConvProblem) -> Images:
    types = TYPE_OF[problem.dtype], TYPE_OF[problem.out_dtype or problem.dtype]
    block = None if problem.channels_last else 1
    fixed = problem.route if problem.takes_codes else None
    return Images(types, (block, None if problem.hybrid else block), fixed)


def _narrow(problem: ConvProblem) -> Narrow:
    weights, geometry = None if problem.weights.is_refined else problem.weights, problem.geometry
    return Narrow(weights, _images(problem), geometry.inputs, geometry.outputs)


def _winograd(problem: ConvProblem) -> Winograd:
    return Winograd(problem.weights, _images(problem))


def _in_bytes(target: Target, problem: ConvProblem) -> InBytes:
    arithmetic = Arithmetic(problem.weights, problem.route, UNSIGNED_INPUTS)
    fills_stripes = problem.geometry.outputs % arithmetic.tile(target).columns == 0
    return InBytes(arithmetic, _images(problem), needs_gathering(problem.geometry), fills_stripes)


def _patches(product: Product, problem: ConvProblem) -> Patches:
    geometry, arithmetic = problem.geometry, Arithmetic(problem.weights, problem.route, product)
    # A rotation or a low-rank term mixes the zeros with the other columns.
    skips_zeros = (
        geometry.transposed and max(geometry.stride) > 1 and not problem.weights.is_refined
    )
    return Patches(arithmetic, _images(problem), geometry.groups > 1, skips_zeros)


def _launch(
    target: Target, generator: Callable[[ConvProblem], Generator], problem: ConvProblem
) -> ConvKernel:
    made, bias = generator(problem), load(Operand(1, problem.dtype, 1)).to(torch.float32)

    @cache
    def native(has_bias: bool) -> NativeCall:
        epilogue = ConvEpilogue(load(Totals()) + bias) if has_bias else UNCHANGED
        return native_call(replace(made, epilogue=epilogue), target, problem.geometry, has_bias)  # type: ignore[type-var]

    def launch(x: Tensor, buffer: Tensor, bias: Tensor | None, out: Tensor) -> None:
        shift = 0 if bias is None else bias.data_ptr()
        native(bias is not None)(x.data_ptr(), buffer.data_ptr(), out.data_ptr(), shift)

    if isinstance(made, Narrow) and made.weights is None:
        return _decoding_first(made, launch, target, problem)
    return launch


def _decoding_first(
    made: Narrow, launch: ConvKernel, target: Target, problem: ConvProblem
) -> ConvKernel:
    """A narrow filter is small, so a rotation or a low-rank term is simply worked into a copy."""
    geometry, layout = problem.geometry, problem.layout
    _, decode = DEQUANTIZE.choose(LookupProblem(problem.weights, torch.float32, problem.device))
    outputs, columns = range(0, layout.rows * layout.columns, layout.columns), range(layout.columns)
    of_floats = replace(made, images=replace(made.images, types=(F32, F32)))
    pack = of_floats.packer(target, geometry, [*outputs], [*columns])

    def run(x: Tensor, buffer: Tensor, bias: Tensor | None, out: Tensor) -> None:
        floats = buffer.new_empty(layout.shape, dtype=torch.float32)
        decode(layout, buffer, None, floats)
        launch(x, pack(floats), bias, out)

    return run


def generators() -> Iterator[Candidate[ConvProblem, Generator]]:
    """They stop short of the code, so that a plan can still give each an epilogue."""
    for target in TARGETS.values():
        products = products_of(target)
        tiled = SuitsWinograd(has_byte_dot=products[0].primitive.startswith("dot4"))
        # Without VNNI, making the weights signed as they are read costs more than staging them.
        in_bytes = UNSIGNED_INPUTS.primitive in target.tiles and not target.matrix_unit
        in_bytes &= target.architecture == "x86_64"
        if BOUNDED_BYTES.primitive in target.tiles:
            products.insert(0, BOUNDED_BYTES)
        kernels: list[tuple[str, Callable[[ConvProblem], Generator], Requirement[ConvProblem]]] = [
            ("narrow", _narrow, NarrowGroups()),
            *([("winograd", _winograd, tiled)] if INT16_PAIRS in products else []),
            *([("bytes", partial(_in_bytes, target), SuitsBytes())] if in_bytes else []),
            *((f"patches.{p.name}", partial(_patches, p), ExactWith(p)) for p in products),
        ]
        for name, generator, requirement in kernels:
            yield Candidate(f"conv.{name}.{target.name}", generator, [requirement], target)


def float_generators() -> Iterator[Candidate[ConvProblem, Generator]]:
    """For a filter that is not quantized. Only plans need these: eagerly, torch convolves."""

    def narrow(problem: ConvProblem) -> Narrow:
        return replace(_narrow(problem), weights=None)

    def patches(problem: ConvProblem) -> Patches:
        source, grouped = Strided(TYPE_OF[problem.dtype]), problem.geometry.groups > 1
        return Patches(plain_arithmetic(FLOATS), _images(problem), grouped, source=source)

    for name, target in TARGETS.items():
        yield Candidate(f"conv.narrow.{name}", narrow, [NarrowGroups()], target)
        yield Candidate(f"conv.patches.{FLOATS.name}.{name}", patches, target=target)


def _generated() -> Iterator[Candidate[ConvProblem, ConvKernel]]:
    for each in generators():
        assert isinstance(each.target, Target)
        build = partial(_launch, each.target, each.build)
        yield Candidate(each.name, build, [ON_CPU, F32_OR_HALF, *each.requires], each.target)


CONV: Table[ConvProblem, ConvKernel] = Table(
    "conv",
    [
        *_generated(),
        *gpu.CONV,
        Candidate("conv.reference", reference.build, [OneOf("dtype", FLOAT_DTYPES)]),
    ],
    alternatives={"dtype": FLOAT_DTYPES},
)


def settle_conv_route(name: str, weights: WeightFormat, device: str, geometry: Geometry) -> Route:
    """As for `linear`, but for static bytes and for two kernels that do their own arithmetic."""
    is_small = (
        weights.number.bits <= 8
        and weights.integer_range is not None
        and weights.integer_range.exact
    )
    is_free = name == "auto" and device == "cpu"
    if is_free and weights.static and is_small and not weights.is_refined:
        return STATIC_BYTES
    if is_narrow(geometry):  # each input is used too few times to gain by rounding it
        return ROUTES["dequantize"]
    if is_free and not _against_winograd(geometry, weights):
        return ROUTES["int16"]  # what the reference runs, as the nearest to Winograd's words
    return settle_route(name, weights, device)
