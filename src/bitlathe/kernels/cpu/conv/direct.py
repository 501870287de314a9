"""Filters of plain floats or bytes. Nothing is rounded, so rows point straight into the window.

The window has no spare channels, so the taps of a filter's row are one *run* in it. That is what
makes a first layer cheap: seven taps of three channels are 21 numbers side by side.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from bitlathe.formats.panels import PANEL
from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.targets import Target, Tile
from bitlathe.jit.types import F32, I32, U32, Type
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.conv_geometry import Geometry, phases
from bitlathe.kernels.cpu.conv.frame import Frame
from bitlathe.kernels.cpu.conv.output import Epilogue, Put, Stripe
from bitlathe.kernels.cpu.conv.packing import ABSENT, Packing, in_runs
from bitlathe.kernels.cpu.conv.plan import COMMON, Block, Plan, Step
from bitlathe.kernels.cpu.conv.window import Window
from bitlathe.kernels.cpu.products import FLOATS, WORDS, Product, products_of
from bitlathe.kernels.cpu.tile import Sums

_WINDOW_BYTES = 192 << 10  # roughly; it stays in a second-level cache while all stripes pass
_PIXELS = range(48, 241)
_UNROLLED = 4


def product_for(target: Target, source: Type) -> Product:
    """The fastest that takes both sides as they are, and sums in 32 bits."""
    if not source.is_signed:
        return FLOATS
    signed = (p for p in products_of(target) if p.weight.is_signed and p.sum == I32)
    return next(signed, WORDS)


@dataclass(frozen=True)
class Direct:
    product: Product
    types: tuple[Type, Type]  # of the input and the output
    blocks: tuple[Block, Block]
    epilogue: Epilogue

    # A *step* is what one instruction consumes; `offsets` has each one's place in the window.
    arguments: ClassVar = Arguments(*COMMON, "step_count", "offsets")

    def generate(self, v: Builder) -> None:
        frame, width = Frame(v, self.arguments, self.blocks), self._tile(v.target).columns
        window, outputs = Window(frame, self.types[0], self.product.activation), frame["outputs"]
        stripes = (outputs + (width - 1)) // width
        with frame.share(frame["groups"], stripes) as piece:
            with window.follow(piece):
                window.fill(piece.group * frame["inputs"], frame["inputs"])
            number, within = piece.group * stripes + piece.stripe, piece.stripe * width
            weights = frame.pointer("weight", U32) + number * frame["step_count"] * width
            first, count = piece.group * outputs + within, v.minimum(outputs - within, width)
            stripe = Stripe(piece.box, self.types[1], first, count, width)
            with stripe.writing(self.epilogue) as put:
                self._multiply(window, weights, piece.box.rows, put)

    def steps(self, target: Target, geometry: Geometry) -> list[Step]:
        plan, depth = self._plan(geometry), self.product.depth
        runs = self._runs(plan)
        offsets = [
            start + done
            for start in runs
            for done in range(0, geometry.columns // len(runs), depth)
        ]
        width = self._tile(target).columns
        return [Step(plan, width, {"step_count": len(offsets)}, {}, {"offsets": offsets})]

    def packer(
        self, target: Target, geometry: Geometry, outputs: list[int], columns: list[int]
    ) -> Callable[[Tensor], Tensor]:
        """For a filter whose outputs and columns lie at these offsets."""
        width, runs = self._tile(target).columns, len(self._runs(self._plan(geometry)))
        return Packing(self.types[0], self.product.weight, width).bind(
            target,
            in_runs(outputs, geometry.groups, width, filler=0),
            in_runs(columns, runs, self.product.depth, filler=ABSENT),
        )

    def _multiply(self, window: Window, weights: Pointer, rows: Value, put: Put) -> None:
        frame, v, product = window.frame, window.frame.v, self.product
        (height, width), lanes = self._tile(v.target), min(v.lanes(), PANEL)
        totals, steps = v.stack(product.sum, height * width), frame["step_count"]

        def add(sums: Sums, pixels: list[Pointer], step: Value) -> None:
            offset, own = (frame.table("offsets") + step).load(), weights + step * width
            sums.add(
                [pixel + offset for pixel in pixels],
                lambda _, vector: (own + vector * lanes).load(lanes).view(product.weight),
                [0],
            )

        with v.loop(0, rows, height) as first:
            origins = frame.memory("origins") + first
            pixels = [window.start + (origins + row).load() for row in range(height)]
            sums, whole = Sums(v, product, height, width // lanes, lanes), steps & -_UNROLLED
            with v.loop(0, whole, _UNROLLED) as step:
                for more in range(_UNROLLED):
                    add(sums, pixels, step + more)
            with v.loop(whole, steps) as step:
                add(sums, pixels, step)
            for row in range(height):
                for vector in range(width // lanes):
                    (totals + (row * width + vector * lanes)).store(sums[row, vector])
            with v.loop(v.minimum(rows - first, height)) as index:
                put(first + index, (totals + index * width).load(width))

    def _tile(self, target: Target) -> Tile:
        return target.tiles.get(self.product.primitive, target.tiles[FLOATS.primitive])

    def _plan(self, geometry: Geometry) -> Plan:
        height, width = geometry.stride
        fitting = _WINDOW_BYTES // (geometry.inputs * height * width * F32.size)
        pixels = min(max(fitting, _PIXELS[0]), _PIXELS[-1])
        return Plan(geometry, phases(geometry)[0], self.blocks, pixels, geometry.inputs)

    def _runs(self, plan: Plan) -> list[int]:
        """Where each starts. If a row's taps are apart, as under dilation, each is a run."""
        taps = list(plan.taps().values())
        return taps[:: plan.geometry.filter[-1]] if plan.cuts[-1].tap_pitch == 1 else taps
