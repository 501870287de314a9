"""The candidates for convolutions with quantized filters."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from bitlathe.dispatch import Candidate, OneOf, Requirement, Table
from bitlathe.formats.panels import BLOCK, PANEL
from bitlathe.formats.routes import ROUTES, Route
from bitlathe.formats.weights import FLOAT_DTYPES, WeightFormat
from bitlathe.jit.targets import TARGETS, Target
from bitlathe.jit.types import F32, TYPE_OF
from bitlathe.kernels.cpu.conv.binding import Generator, Launch
from bitlathe.kernels.cpu.conv.narrow import Narrow, is_narrow
from bitlathe.kernels.cpu.conv.patches import Patches
from bitlathe.kernels.cpu.conv.plan import Block
from bitlathe.kernels.cpu.conv.winograd import Winograd
from bitlathe.kernels.cpu.products import WORDS, Arithmetic, Product, products_of
from bitlathe.kernels.gpu import candidates as gpu
from bitlathe.kernels.problems.conv import Conv2dProblem, ConvKernel, ConvProblem
from bitlathe.kernels.problems.geometry import Geometry, by
from bitlathe.kernels.problems.linear import LookupProblem
from bitlathe.kernels.reference import conv as reference
from bitlathe.kernels.requirements import F32_OR_HALF, ON_CPU, ExactWith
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
    def objection(self, problem: ConvProblem, /) -> str | None:
        named = f"route {problem.route.name} rounds patches, not transformed tiles"
        unsuited = _against_winograd(problem.geometry, problem.weights)
        return unsuited or (None if problem.automatic else named)


def _against_winograd(geometry: Geometry, weights: WeightFormat) -> str | None:
    if geometry.filter not in ((3, 3), (1, 3, 3)):
        return f"filter is {by(geometry.filter)}; needs 3x3"
    if geometry.transposed or max(*geometry.stride, *geometry.dilation) > 1:
        return "needs stride and dilation 1, not transposed"
    if not weights.is_plain or weights.static or weights.group or weights.offset:
        return f"weights are {weights}; needs plain signed codes with a scale for each output"
    if geometry.inputs % BLOCK or (geometry.groups > 1 and geometry.outputs % (4 * PANEL)):
        return f"needs inputs in multiples of {BLOCK}, and groups' outputs of {4 * PANEL}"
    return None


def _block(problem: ConvProblem) -> Block:
    return None if problem.channels_last else 1


def narrow(problem: ConvProblem) -> Narrow:
    type, geometry = TYPE_OF[problem.dtype], problem.geometry
    weights = None if problem.weights.is_refined else problem.weights
    return Narrow(weights, (type, type), _block(problem), geometry.inputs, geometry.outputs)


def winograd(problem: ConvProblem) -> Winograd:
    return Winograd(problem.weights, TYPE_OF[problem.dtype], _block(problem))


def patches(product: Product, problem: ConvProblem) -> Patches:
    geometry, arithmetic = problem.geometry, Arithmetic(problem.weights, problem.route, product)
    # A rotation or a low-rank term mixes the zeros with the other columns.
    skips_zeros = (
        geometry.transposed and max(geometry.stride) > 1 and not problem.weights.is_refined
    )
    return Patches(arithmetic, TYPE_OF[problem.dtype], _block(problem), skips_zeros)


def _launch(
    target: Target, generator: Callable[[ConvProblem], Generator], problem: ConvProblem
) -> ConvKernel:
    made = generator(problem)
    launch = Launch.of(made, target, problem.geometry)
    if isinstance(made, Narrow) and made.weights is None:
        return _decoding_first(made, launch, target, problem)
    return launch


def _decoding_first(
    made: Narrow, launch: Launch, target: Target, problem: ConvProblem
) -> ConvKernel:
    """A narrow filter is small, so a rotation or a low-rank term is simply worked into a copy."""
    geometry, layout = problem.geometry, problem.layout
    _, decode = DEQUANTIZE.choose(LookupProblem(problem.weights, torch.float32, problem.device))
    outputs, columns = range(0, layout.rows * layout.columns, layout.columns), range(layout.columns)
    pack = replace(made, types=(F32, F32)).packer(target, geometry, [*outputs], [*columns])

    def run(x: Tensor, buffer: Tensor, bias: Tensor | None, out: Tensor) -> None:
        floats = buffer.new_empty(layout.shape, dtype=torch.float32)
        decode(layout, buffer, None, floats)
        launch(x, pack(floats), bias, out)

    return run


def _generated() -> Iterator[Candidate[ConvProblem, ConvKernel]]:
    for target in TARGETS.values():
        products = products_of(target)
        kernels: list[tuple[str, Callable[[ConvProblem], Generator], Requirement[ConvProblem]]] = [
            ("narrow", narrow, NarrowGroups()),
            *([("winograd", winograd, SuitsWinograd())] if WORDS in products else []),
            *((f"patches.{p.name}", partial(patches, p), ExactWith(p)) for p in products),
        ]
        for name, generator, requirement in kernels:
            build = partial(_launch, target, generator)
            yield Candidate(
                f"conv.{name}.{target.name}", build, [ON_CPU, F32_OR_HALF, requirement], target
            )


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
    """As for `linear`, but for two kernels that do their own arithmetic."""
    if is_narrow(geometry):  # each input is used too few times to gain by rounding it
        return ROUTES["dequantize"]
    if name == "auto" and device == "cpu" and not _against_winograd(geometry, weights):
        return ROUTES["int16"]  # what the reference runs, as the nearest to Winograd's words
    return settle_route(name, weights, device)
