"""Filters of plain floats or bytes. Nothing is rounded, so rows point straight into the window.

The window has no spare channels, so the taps of a filter's row are one *run* in it. That is what
makes a first layer cheap: seven taps of three channels are 21 numbers side by side.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from bitlathe.formats.panels import PANEL
from bitlathe.jit.builder import Builder
from bitlathe.jit.targets import Target, Tile
from bitlathe.jit.types import F32, I32, U32, Type
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.conv.binding import Launch
from bitlathe.kernels.cpu.conv.frame import Box, Frame
from bitlathe.kernels.cpu.conv.output import UNCHANGED, ConvEpilogue, Stripe
from bitlathe.kernels.cpu.conv.packing import ABSENT, Packing, in_runs
from bitlathe.kernels.cpu.conv.slots import Table
from bitlathe.kernels.cpu.conv.tiling import ChannelBlock, Tiling
from bitlathe.kernels.cpu.conv.window import Window
from bitlathe.kernels.cpu.matmul import Put
from bitlathe.kernels.cpu.products import FLOATS, INT16_PAIRS, Product, products_of
from bitlathe.kernels.cpu.sums import Sums
from bitlathe.kernels.problems.geometry import Geometry, phases
from bitlathe.kernels.steps import Slot

_WINDOW_BYTES = 192 << 10  # roughly; it stays in a second-level cache while all stripes pass
_PIXELS = range(48, 451)
_UNROLLED = 4


def product_for(target: Target, source: Type) -> Product:
    """The fastest that takes both sides as they are, and sums in 32 bits."""
    if not source.is_signed:
        return FLOATS
    signed = (p for p in products_of(target) if p.weight.is_signed and p.sum == I32)
    return next(signed, INT16_PAIRS)


class Term(NamedTuple):
    """A run of the window, and what multiplies it: a run of the filter, less any others."""

    offset: int
    runs: tuple[int | None, ...]


class DirectSlots(NamedTuple):
    step_count: Slot  # a *step* is what one instruction consumes
    offsets: Slot  # a table of each step's place in the window
    shared_steps: Slot  # this and the next are for `Paired`
    window_size: Slot


@dataclass(frozen=True)
class Direct:
    product: Product
    types: tuple[Type, Type]  # of the input and the output
    blocks: tuple[ChannelBlock, ChannelBlock]
    epilogue: ConvEpilogue = UNCHANGED

    def generate(self, v: Builder) -> None:
        frame, width = Frame(v, DirectSlots, self.blocks), self._tile(v.target).columns
        window = Window(frame, self.types[0], self.product.activation)
        outputs = frame.common.outputs
        stripes = (outputs + (width - 1)) // width
        with frame.share(frame.common.groups, stripes) as piece:
            with window.follow(piece):
                self._fill(window, piece.group * frame.common.inputs)
            number, within = piece.group * stripes + piece.stripe, piece.stripe * width
            weights = v.pointer(frame.addresses.weight, U32) + number * frame.own.step_count * width
            first, count = piece.group * outputs + within, v.minimum(outputs - within, width)
            stripe = Stripe(piece.box, self.types[1], first, count, width)
            with stripe.writing(self.epilogue) as put:
                self._multiply(window, weights, piece.box, put)

    def launches(self, target: Target, geometry: Geometry) -> list[Launch]:
        tiling = self._tiling(geometry)
        within = range(0, geometry.columns // len(self._runs(tiling)), self.product.depth)
        offsets = [term.offset + done for term in self._terms(tiling) for done in within]
        shared = sum(None not in term.runs for term in self._terms(tiling)) * len(within)
        own = DirectSlots(len(offsets), Table(offsets), shared, tiling.window_size)
        return [Launch(tiling, self._tile(target).columns, own)]

    def packer(
        self, target: Target, geometry: Geometry, outputs: list[int], columns: list[int]
    ) -> Callable[[Tensor], Tensor]:
        """For a filter whose outputs and columns lie at these offsets."""
        tiling, width = self._tiling(geometry), self._tile(target).columns
        terms, count = self._terms(tiling), len(self._runs(tiling))
        columns = in_runs(columns, count, self.product.depth, filler=ABSENT)
        length = len(columns) // count
        sources = [
            ABSENT if run is None else columns[run * length + within]
            for term in terms
            for within in range(length)
            for run in term.runs
        ]
        packing = Packing(self.types[0], self.product.weight, width, len(terms[0].runs))
        return packing.bind(target, in_runs(outputs, geometry.groups, width, filler=0), sources)

    def _terms(self, tiling: Tiling) -> list[Term]:
        return [Term(start, (run,)) for run, start in enumerate(self._runs(tiling))]

    def _fill(self, window: Window, first: Value) -> None:
        window.fill(first, window.frame.common.inputs)

    def _multiply(self, window: Window, weights: Pointer, box: Box, put: Put) -> None:
        frame, v, (height, width) = window.frame, window.frame.v, self._tile(window.frame.v.target)
        with v.loop(0, box.rows, height) as first:
            origins = frame.origins + first
            pixels = [window.start + (origins + row).load() for row in range(height)]
            totals = self._sum(frame, pixels, weights, v.index(0), frame.own.step_count)
            with v.loop(v.minimum(box.rows - first, height)) as row:
                put(first + row, (totals + row * width).load(width))

    def _sum(
        self, frame: Frame, pixels: list[Pointer], weights: Pointer, first: Value, count: Value
    ) -> Pointer:
        """The totals `[pixel][output]` of `count` steps, from step `first` on."""
        v, product = frame.v, self.product
        (height, width), lanes = self._tile(v.target), min(v.lanes(), PANEL)
        sums, whole = Sums(v, product, height, width // lanes, lanes), first + (count & -_UNROLLED)

        def add(step: Value) -> None:
            offset, own = (frame.table(frame.own.offsets) + step).load(), weights + step * width
            sums.add(
                [pixel + offset for pixel in pixels],
                lambda _, vector: (own + vector * lanes).load(lanes).view(product.weight),
                [0],
            )

        with v.loop(first, whole, _UNROLLED) as step:
            for more in range(_UNROLLED):
                add(step + more)
        with v.loop(whole, first + count) as step:
            add(step)
        totals = v.stack(product.sum, height * width)
        for row in range(height):
            for vector in range(width // lanes):
                (totals + (row * width + vector * lanes)).store(sums[row, vector])
        return totals

    def _tile(self, target: Target) -> Tile:
        return target.tiles.get(self.product.primitive, target.tiles[FLOATS.primitive])

    def _tiling(self, geometry: Geometry) -> Tiling:
        height, width = geometry.stride
        fitting = _WINDOW_BYTES // (geometry.inputs * height * width * F32.size)
        pixels = min(max(fitting, _PIXELS[0]), _PIXELS[-1])
        return Tiling(geometry, phases(geometry)[0], self.blocks, pixels, geometry.inputs)

    def _runs(self, tiling: Tiling) -> list[int]:
        """Where each starts. If a row's taps are apart, as under dilation, each is a run."""
        taps = list(tiling.taps().values())
        return taps[:: tiling.geometry.filter[-1]] if tiling.cuts[-1].tap_pitch == 1 else taps
