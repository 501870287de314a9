"""Depthwise convolutions, and others whose groups are narrower than a vector.

Each lane is an output channel with inputs of its own, so nothing is broadcast, and rounding the
inputs would save nothing.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from bitlathe.formats.panels import BLOCK, PANEL
from bitlathe.formats.routes import ROUTES
from bitlathe.formats.weights import WeightFormat
from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.sizes import ceil_div
from bitlathe.jit.targets import Target
from bitlathe.jit.types import F32, I32, U8, Type
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.conv.frame import Frame
from bitlathe.kernels.cpu.conv.images import Images
from bitlathe.kernels.cpu.conv.output import Epilogue, Put, Stripe, add_bias
from bitlathe.kernels.cpu.conv.packing import Packing, in_runs
from bitlathe.kernels.cpu.conv.plan import COMMON, Plan, Step, spread
from bitlathe.kernels.cpu.conv.window import Window
from bitlathe.kernels.cpu.decode import PackedMatrix
from bitlathe.kernels.cpu.operands import Decoded
from bitlathe.kernels.cpu.products import FLOATS, Arithmetic
from bitlathe.kernels.problems.geometry import Geometry, phases

_PIXELS = 256  # in a box, at stride 1
_SLAB_PANELS = 10
_SUMS = 8  # registers of them: enough to hide the latency of a multiply-add


def is_narrow(geometry: Geometry) -> bool:
    """Whether a panel's outputs are several whole groups, whose inputs fit one vector."""
    inputs, outputs = geometry.inputs, geometry.outputs
    return geometry.groups > 1 and inputs <= outputs < PANEL and PANEL % outputs == 0


@dataclass(frozen=True)
class Narrow:
    weights: WeightFormat | None  # None for a plain filter, as `packer` leaves it
    images: Images
    inputs: int  # of a group, as are the outputs
    outputs: int
    epilogue: Epilogue = add_bias

    arguments: ClassVar = Arguments(*COMMON, "slab", "columns", "tap_count", "decoded", "taps")

    def generate(self, v: Builder) -> None:
        frame = Frame(v, self.arguments, self.images.blocks)
        (source, result), outputs = self.images.types, frame["groups"] * self.outputs
        window, matrix = Window(frame, source, self._plain_sum), None
        if self.weights is not None:
            matrix = PackedMatrix(
                self.weights, frame.pointer("weight", U8), outputs, frame["columns"]
            )
            window = self.images.float_window(frame, matrix)
        slab = frame["slab"]
        with frame.share((outputs + slab - 1) // slab, slab // PANEL) as piece:
            start, within = piece.group * slab, piece.stripe * PANEL
            with window.follow(piece):
                window.fill(
                    self._inputs_of(start), self._inputs_of(v.minimum(outputs - start, slab))
                )
            first = start + within
            stripe = Stripe(piece.box, result, first, v.minimum(outputs - first, PANEL), PANEL)
            with v.when(first < outputs), stripe.writing(self.epilogue) as put:
                weights = self._panel(frame, matrix, first // PANEL)
                self._multiply(
                    frame, window.start + self._inputs_of(within), weights, piece.box.rows, put
                )

    def steps(self, target: Target, geometry: Geometry) -> list[Step]:
        # A window holds the inputs of a *slab* of outputs. Where a pixel's channels lie together,
        # a wide one reads memory in order.
        panels, blocks = ceil_div(geometry.groups * self.outputs, PANEL), self.images.blocks
        slab = ceil_div(panels, panels if blocks[0] else ceil_div(panels, _SLAB_PANELS)) * PANEL
        steps = []
        for phase in phases(geometry):
            pixels = max(_PIXELS // math.prod(sweep.stride for sweep in phase), _PIXELS // 2)
            plan = Plan(geometry, phase, blocks, pixels, spread(slab))
            taps = plan.taps()
            values = {"slab": slab, "columns": geometry.columns, "tap_count": len(taps)}
            memory = {"decoded": ceil_div(geometry.columns, BLOCK) * BLOCK * PANEL * F32.size}
            table = [n for tap, offset in taps.items() for n in (offset, tap * self.inputs * PANEL)]
            steps.append(Step(plan, PANEL, values, memory, {"taps": table}))
        return steps

    def packer(
        self, target: Target, geometry: Geometry, outputs: list[int], columns: list[int]
    ) -> Callable[[Tensor], Tensor]:
        """For a plain filter whose outputs and columns lie at these offsets."""
        packing = Packing(self.images.types[0], self._plain_sum, PANEL)
        return packing.bind(target, in_runs(outputs, 1, PANEL, filler=0), columns)

    @property
    def _plain_sum(self) -> Type:
        return I32 if self.images.types[0].is_signed else F32

    def _inputs_of(self, outputs: Value) -> Value:
        return outputs // self.outputs * self.inputs

    def _panel(self, frame: Frame, matrix: PackedMatrix | None, panel: Value) -> Pointer:
        """Its weights as `[column][output]`."""
        v, columns = frame.v, frame["columns"]
        if matrix is None:
            return frame.pointer("weight", self._plain_sum) + panel * columns * PANEL
        floats = frame.memory("decoded", F32)
        arithmetic = Arithmetic(matrix.format, ROUTES["dequantize"], FLOATS)
        decoded = Decoded(arithmetic, matrix.strips(v, panel, PANEL))
        with v.loop(0, columns, BLOCK) as column:
            operand = decoded.block(column)
            for within in range(BLOCK):
                parts = [operand(within, vector) for vector in range(decoded.vectors)]
                (floats + (column + within) * PANEL).store(v.join(parts))
        return floats

    def _multiply(
        self, frame: Frame, inputs: Pointer, weights: Pointer, rows: Value, put: Put
    ) -> None:
        v = frame.v
        height = _SUMS * min(v.lanes(), PANEL) // PANEL
        multiply_add: Callable[[Value, Value, Value], Value] = (
            v.multiply_add if inputs.type.is_float else lambda a, b, c: a * b + c
        )
        group_starts = [lane // self.outputs * self.inputs for lane in range(PANEL)]
        with v.loop(0, rows, height) as first:
            origins = frame.memory("origins") + first
            pixels = [inputs + (origins + row).load() for row in range(height)]
            sums = [v.variable(v.constant(0, inputs.type, PANEL)) for _ in pixels]
            with v.loop(frame["tap_count"]) as tap:
                offset, column = ((frame.table("taps") + (2 * tap + n)).load() for n in (0, 1))
                for channel in range(self.inputs):
                    weight = (weights + column + channel * PANEL).load(PANEL)
                    for pixel, own in zip(pixels, sums, strict=True):
                        values = (pixel + offset).load(PANEL)
                        picked = values.shuffle(start + channel for start in group_starts)
                        own.value = multiply_add(picked, weight, own.value)
            for row, own in enumerate(sums):
                with v.when(first + row < rows):
                    put(first + row, own.value)
