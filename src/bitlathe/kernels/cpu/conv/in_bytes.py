"""Static int8 between layers of a plan: bytes times bytes, with nothing staged or rescaled.

The window holds the input's codes, lifted to be unsigned, and a tile's rows point straight into it.
Weights are read from their panels. One scale serves all columns, so a tile's sums stay in
registers for the whole filter, and then go to the epilogue.

After a ReLU the lowest code stands for zero, and it is lifted to 0. Only other inputs need
zero-point compensation, which is what the filter makes of a patch of zeros.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bitlathe.formats.panels import BLOCK, LINE, PANEL, QUAD
from bitlathe.formats.routes import BYTE_LIMIT
from bitlathe.jit.builder import Builder
from bitlathe.jit.sizes import CACHE_LINE, ceil_div, round_up
from bitlathe.jit.targets import Target
from bitlathe.jit.types import F32, I32, U8
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.conv.binding import Launch
from bitlathe.kernels.cpu.conv.frame import Frame
from bitlathe.kernels.cpu.conv.images import Images
from bitlathe.kernels.cpu.conv.output import UNCHANGED, ConvEpilogue, Stripe
from bitlathe.kernels.cpu.conv.slots import Region, Table
from bitlathe.kernels.cpu.conv.tiling import Tiling
from bitlathe.kernels.cpu.conv.window import Window
from bitlathe.kernels.cpu.decode import Block, PackedMatrix, Strip
from bitlathe.kernels.cpu.matmul import row_tiles
from bitlathe.kernels.cpu.products import Arithmetic
from bitlathe.kernels.cpu.sums import Sums
from bitlathe.kernels.problems.geometry import Geometry, phases
from bitlathe.kernels.steps import Slot

MOST_COLUMNS = 1 << 16  # so many products of 254 and 128 still fit 32 bits
_WINDOW_BYTES = 256 << 10  # roughly; it stays in the second cache while all stripes pass
_PIXELS = range(50, 201)


class _Slots(NamedTuple):
    columns: Slot
    # A table of offsets from a row's origin: one for each block of columns, or if patches are
    # gathered, a pair for each of `copies`, with the column that it goes to.
    offsets: Slot
    copies: Slot
    patches: Slot  # a region, as is the next
    sums: Slot


def needs_gathering(geometry: Geometry) -> bool:
    """Whether a block of columns may span two taps, as in a first layer."""
    return geometry.inputs % BLOCK != 0 and geometry.columns > geometry.inputs


@dataclass(frozen=True)
class InBytes:
    arithmetic: Arithmetic  # of bounded weights, whose padding is zero and so may meet any bytes
    images: Images
    gathers: bool
    fills_stripes: bool  # so the epilogue needs no tails, which shows where filters are short
    epilogue: ConvEpilogue = UNCHANGED

    def generate(self, v: Builder) -> None:
        frame = Frame(v, _Slots, self.images.blocks)
        tallest, width = self.arithmetic.tile(v.target)
        groups, inputs, outputs = frame.common.groups, frame.common.inputs, frame.common.outputs
        packed = v.pointer(frame.addresses.weight, U8)
        weights = PackedMatrix(self.arithmetic.weights, packed, groups * outputs, frame.own.columns)
        levels = self.images.range(frame, weights)
        zero = _lifted(levels.zero_code)
        window = Window(frame, self.images.types[0], U8, lambda x: _lifted(levels.codes(x)), zero)
        patches, patch_bytes = frame.memory(frame.own.patches, U8), weights.padded_columns + BLOCK

        def origin(row: Value) -> Pointer:
            if self.gathers:
                return patches + row * patch_bytes
            return window.start + (frame.origins + row).load()

        def offset(column: Value) -> Value:
            if self.gathers:
                return column
            return (frame.table(frame.own.offsets) + (column >> BLOCK.bit_length() - 1)).load()

        with frame.share(groups, ceil_div(v.index(outputs), width)) as piece:
            rows, within = piece.box.rows, piece.stripe * width
            with window.follow(piece):
                window.fill(piece.group * inputs, inputs)
                if self.gathers:
                    _gather(window, rows, origin)
            first = piece.group * outputs + within
            filters = _Filters(frame, self.arithmetic, weights, first, width)
            compensation, blank = v.variable(v.constant(0, F32, width)), v.stack(U8, BLOCK)
            with v.when(zero.differs(0)):
                blank.store(window.zeros(BLOCK))
                of_zeros = filters.times([blank], lambda _: v.index(0))
                compensation.value = of_zeros.load(width).to(F32)
            count = v.index(width) if self.fills_stripes else v.minimum(outputs - within, width)
            scale = filters.scale * levels.scale
            stripe = Stripe(
                piece.box, self.images.types[1], first, count, width, compensation.value, scale
            )
            with stripe.writing(self.epilogue) as put:
                for top, height in row_tiles(v, rows, tallest):
                    sums = filters.times([origin(top + row) for row in range(height)], offset)
                    with v.loop(height) as row:
                        put(top + row, (sums + row * width).load(width).to(F32))

    def launches(self, target: Target, geometry: Geometry) -> list[Launch]:
        (phase,), inputs, tile = phases(geometry), geometry.inputs, self.arithmetic.tile(target)
        pixels = min(max(_WINDOW_BYTES // inputs, _PIXELS[0]), _PIXELS[-1])
        # A spare line keeps neighbouring pixels in different cache sets.
        pitch = inputs + CACHE_LINE * (inputs % (4 * CACHE_LINE) == 0)
        tiling = Tiling(geometry, phase, self.images.blocks, pixels, pitch)
        starts = tiling.taps().values()
        if self.gathers:
            offsets = _copies([start + channel for start in starts for channel in range(inputs)])
        else:
            offsets = [start + channel for start in starts for channel in range(0, inputs, BLOCK)]
        patches = tiling.rows * (round_up(geometry.columns, BLOCK) + BLOCK) * self.gathers
        sums = Region(tile.rows * tile.columns * I32.size)
        own = _Slots(geometry.columns, Table(offsets), len(offsets) // 2, Region(patches), sums)
        return [Launch(tiling, tile.columns, own)]


class _Filters:
    """The weights of one stripe."""

    def __init__(
        self, frame: Frame, arithmetic: Arithmetic, weights: PackedMatrix, first: Value, width: int
    ) -> None:
        v = frame.v
        self._frame, self._product, self._weights = frame, arithmetic.product, weights
        self._strips: Sequence[Strip] = weights.strips(v, first // PANEL, width)
        self.scale = v.join([strip.scaling(v.index(0)).scale for strip in self._strips])
        self._size = weights.panel_bytes * (width // PANEL)
        self._next = self._strips[0].lines + self._size
        self._fetched = v.variable(v.index(0))

    def times(self, rows: Sequence[Pointer], offset: Callable[[Value], Value]) -> Pointer:
        """I32 `[row][output]`. Meanwhile it prefetches some more of the next stripe."""
        frame, v, product = self._frame, self._frame.v, self._product
        vectors, lanes = len(self._strips), self._strips[0].lanes
        sums = Sums(v, product, len(rows), vectors, lanes)
        lines = 2 * ceil_div(vectors * lanes, PANEL)  # so that four tiles fetch it all
        with v.loop(0, self._weights.padded_columns, BLOCK) as column:
            for line in range(lines):
                (self._next + (self._fetched.value + line * LINE)).prefetch(level=2)
            self._fetched.value = v.minimum(self._fetched.value + lines * LINE, self._size)
            blocks, at = [Block(strip, column, None) for strip in self._strips], offset(column)
            sums.add(
                [row + at for row in rows],
                lambda within, vector: product.operand(blocks[vector], within),
                range(0, BLOCK, QUAD),
            )
        result = frame.memory(frame.own.sums, I32)
        for row in range(len(rows)):
            joined = v.join([sums[row, vector] for vector in range(vectors)])
            (result + row * joined.lanes).store(joined)
        return result


def _lifted(codes: Value) -> Value:
    return (codes + BYTE_LIMIT).view(U8)


def _copies(places: Sequence[int]) -> list[int]:
    """Given each column's place, the place and the column at which each copy starts."""
    copies: list[int] = []
    for column, place in enumerate(places):
        if not copies or not place - copies[-2] == column - copies[-1] < BLOCK:
            copies += [place, column]
    return copies


def _gather(window: Window, rows: Value, patch: Callable[[Value], Pointer]) -> None:
    """Each copy runs over into columns that the next one writes, or that meet zero weights."""
    frame, v = window.frame, window.frame.v
    with v.loop(frame.own.copies) as copy:
        place, column = ((frame.table(frame.own.offsets) + (2 * copy + n)).load() for n in (0, 1))
        with v.loop(rows) as row:
            source = window.start + ((frame.origins + row).load() + place)
            (patch(row) + column).store(source.load(BLOCK))
