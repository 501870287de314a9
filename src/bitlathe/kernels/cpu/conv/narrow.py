"""Depthwise convolutions, and others whose groups are narrower than a vector.

Each lane is an output channel with inputs of its own, so nothing is broadcast, and rounding the
inputs would save nothing.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from torch import Tensor

from bitlathe.formats.panels import BLOCK, PANEL
from bitlathe.formats.routes import ROUTES
from bitlathe.formats.weights import WeightFormat
from bitlathe.jit.builder import Builder
from bitlathe.jit.sizes import ceil_div
from bitlathe.jit.targets import Target
from bitlathe.jit.types import F32, I32, U8, Type
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.conv.binding import Launch
from bitlathe.kernels.cpu.conv.frame import Frame
from bitlathe.kernels.cpu.conv.images import Images
from bitlathe.kernels.cpu.conv.output import UNCHANGED, ConvEpilogue, Stripe
from bitlathe.kernels.cpu.conv.packing import Packing, in_runs
from bitlathe.kernels.cpu.conv.slots import Region, Table
from bitlathe.kernels.cpu.conv.tiling import Tiling, spread
from bitlathe.kernels.cpu.conv.window import Window
from bitlathe.kernels.cpu.decode import PackedMatrix
from bitlathe.kernels.cpu.operands import Decoded
from bitlathe.kernels.cpu.products import FLOATS, Arithmetic
from bitlathe.kernels.problems.geometry import Geometry, phases, unpadded
from bitlathe.kernels.steps import Slot

_PIXELS = 256  # in a box, at stride 1
_SLAB_PANELS = 10
_PIECES = 16  # that a small image is still cut into
_BYTES_FOR_A_TAP = 64 << 10  # of input, past which it is read in place
_SUMS = 8  # registers of them: enough to hide the latency of a multiply-add


def is_narrow(geometry: Geometry) -> bool:
    """Whether a panel's outputs are several whole groups, whose inputs fit one vector."""
    inputs, outputs = geometry.inputs, geometry.outputs
    return geometry.groups > 1 and inputs <= outputs < PANEL and PANEL % outputs == 0


class _Slots(NamedTuple):
    slab: Slot  # outputs whose inputs a window holds
    columns: Slot
    tap_count: Slot
    taps: Slot  # a table: each tap's offset from a row's origin, and that of its weights
    decoded: Slot  # a region for a slab's weights in float


@dataclass(frozen=True)
class Narrow:
    weights: WeightFormat | None  # None for a plain filter, as `packer` leaves it
    images: Images
    inputs: int  # of a group, as are the outputs
    outputs: int
    epilogue: ConvEpilogue = UNCHANGED

    def generate(self, v: Builder) -> None:
        frame = Frame(v, _Slots, self.images.blocks)
        (source, result), outputs = self.images.types, frame.common.groups * self.outputs
        window, matrix = Window(frame, source, self._plain_sum), None
        if self.weights is not None:
            matrix = PackedMatrix(
                self.weights, v.pointer(frame.addresses.weight, U8), outputs, frame.own.columns
            )
            window = self.images.float_window(frame, matrix)
        slab, height = frame.own.slab, _SUMS * min(v.lanes(), PANEL) // PANEL
        decoded = v.variable(v.index(-1))
        with frame.share((outputs + slab - 1) // slab, v.index(1)) as piece:
            start, rows = piece.group * slab, piece.box.rows
            count = v.minimum(outputs - start, slab)
            pixels = window.pixels(piece, self._inputs_of(start), self._inputs_of(count))
            weights = v.pointer(frame.addresses.weight, window.type) + start * frame.own.columns
            if matrix is not None:
                weights = frame.memory(frame.own.decoded, F32)
                with v.when(decoded.value.differs(start)):
                    _decode(v, matrix, start, count, weights)
                decoded.value = start
            # All panels take a band of pixels before the next. Where channels lie together a band
            # is one tile, so that both images are swept in order.
            band = height if self.images.blocks[1] is None else rows
            with v.loop(0, rows, band) as top, v.loop(0, count, PANEL) as within:
                lanes = v.minimum(count - within, PANEL)
                stripe = Stripe(piece.box, result, start + within, lanes, PANEL)
                own = pixels + self._inputs_of(within), weights + within * frame.own.columns
                with stripe.writing(self.epilogue) as put, v.loop(top, top + band, height) as first:
                    for row, sums in enumerate(self._tile(frame, *own, first, height)):
                        with v.when(first + row < rows):
                            put(first + row, sums)

    def launches(self, target: Target, geometry: Geometry) -> list[Launch]:
        # A window holds the inputs of a *slab* of outputs. Where a pixel's channels lie together,
        # a wide one reads memory in order.
        panels, blocks = ceil_div(geometry.groups * self.outputs, PANEL), self.images.blocks
        slab = ceil_div(panels, panels if blocks[0] else ceil_div(panels, _SLAB_PANELS)) * PANEL
        launches, in_place = [], self._reads_in_place(geometry)
        parts = phases(geometry)
        if in_place:
            parts = [part for phase in parts for part in product(*map(unpadded, phase))]
        for phase in parts:
            fitting = _PIXELS if max(sweep.stride for sweep in phase) == 1 else _PIXELS // 2
            work = math.prod(sweep.count for sweep in phase) * ceil_div(panels * PANEL, slab)
            pixels = min(fitting * (1 + in_place), max(work // _PIECES, _PIXELS // 4))
            tiling = Tiling(geometry, phase, blocks, pixels, spread(slab), in_place=in_place)
            taps = tiling.taps()
            decoded = Region((slab * geometry.columns + BLOCK * PANEL) * F32.size)
            table = [n for tap, offset in taps.items() for n in (offset, tap * self.inputs * PANEL)]
            own = _Slots(slab, geometry.columns, len(taps), Table(table), decoded)
            launches.append(Launch(tiling, PANEL, own))
        return launches

    def packer(
        self, target: Target, geometry: Geometry, outputs: list[int], columns: list[int]
    ) -> Callable[[Tensor], Tensor]:
        """For a plain filter whose outputs and columns lie at these offsets."""
        packing = Packing(self.images.types[0], self._plain_sum, PANEL)
        return packing.bind(target, in_runs(outputs, 1, PANEL, filler=0), columns)

    def _reads_in_place(self, geometry: Geometry) -> bool:
        """Only a large image's copy costs more than the steps that its borders then take."""
        images, (_, channels, *space) = self.images, geometry.input_shape
        is_held = images.types[0] == F32 and images.blocks[0] is None and images.fixed is None
        fills_panels = self.inputs == self.outputs and channels % PANEL == 0
        size = channels * math.prod(space) * F32.size
        is_large = size > _BYTES_FOR_A_TAP * math.prod(geometry.filter)
        return is_held and fills_panels and is_large and geometry.padding_mode == "zeros"

    @property
    def _plain_sum(self) -> Type:
        return I32 if self.images.types[0].is_signed else F32

    def _inputs_of(self, outputs: Value) -> Value:
        return outputs // self.outputs * self.inputs

    def _tile(
        self, frame: Frame, inputs: Pointer, weights: Pointer, first: Value, height: int
    ) -> list[Value]:
        """A panel's sums for `height` rows. Its weights are `[column][output]`."""
        v, origins = frame.v, frame.origins + first
        multiply_add: Callable[[Value, Value, Value], Value] = (
            v.multiply_add if inputs.type.is_float else lambda a, b, c: a * b + c
        )
        group_starts = [lane // self.outputs * self.inputs for lane in range(PANEL)]
        pixels = [inputs + (origins + row).load() for row in range(height)]
        sums = [v.variable(v.constant(0, inputs.type, PANEL)) for _ in pixels]
        with v.loop(frame.own.tap_count) as tap:
            offset, column = ((frame.table(frame.own.taps) + (2 * tap + n)).load() for n in (0, 1))
            for channel in range(self.inputs):
                weight = (weights + column + channel * PANEL).load(PANEL)
                for pixel, own in zip(pixels, sums, strict=True):
                    values = (pixel + offset).load(PANEL)
                    picked = values.shuffle(start + channel for start in group_starts)
                    own.value = multiply_add(picked, weight, own.value)
        return [own.value for own in sums]


def _decode(v: Builder, matrix: PackedMatrix, first: Value, count: Value, floats: Pointer) -> None:
    """These outputs' weights as `[panel][column][output]`. Each panel runs over into the next."""
    arithmetic = Arithmetic(matrix.format, ROUTES["dequantize"], FLOATS)
    with v.loop(0, count, PANEL) as done, v.loop(0, matrix.columns, BLOCK) as column:
        decoded = Decoded(arithmetic, matrix.strips(v, (first + done) // PANEL, PANEL))
        operand, block = decoded.block(column), floats + done * matrix.columns + column * PANEL
        for within in range(BLOCK):
            parts = [operand(within, vector) for vector in range(decoded.vectors)]
            (block + within * PANEL).store(v.join(parts))
