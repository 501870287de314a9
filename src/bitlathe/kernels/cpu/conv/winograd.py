"""3x3 filters by Winograd's F(2x2, 3x3): 16 multiplications for four outputs, in place of 36.

A *tile* of 4x4 inputs is transformed in float and rounded to words with one scale; a tile of codes
is transformed exactly. So are the filter's codes, as they are staged, and no second copy of them is
ever kept. Each of the 16 *points* of the transform is then a matmul over the input channels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import NamedTuple

from bitlathe.formats.panels import BLOCK, LINE, PANEL
from bitlathe.formats.routes import Route
from bitlathe.formats.weights import WeightFormat
from bitlathe.jit.builder import Builder
from bitlathe.jit.sizes import ceil_div
from bitlathe.jit.targets import Target
from bitlathe.jit.types import F32, I16, U8, U32
from bitlathe.jit.values import Index, Pointer, Value, Variable
from bitlathe.kernels.cpu.activations import EncodedRows, encode_row, row_stride
from bitlathe.kernels.cpu.conv.binding import Launch
from bitlathe.kernels.cpu.conv.frame import Box, Frame, dot, loops
from bitlathe.kernels.cpu.conv.images import Images
from bitlathe.kernels.cpu.conv.output import UNCHANGED, ConvEpilogue, Stripe
from bitlathe.kernels.cpu.conv.slots import Region
from bitlathe.kernels.cpu.conv.tiling import Tiling, spread
from bitlathe.kernels.cpu.conv.window import Window
from bitlathe.kernels.cpu.decode import PackedMatrix
from bitlathe.kernels.cpu.matmul import Put, row_tiles
from bitlathe.kernels.cpu.operands import Decoded
from bitlathe.kernels.cpu.products import INT16_PAIRS, Arithmetic
from bitlathe.kernels.cpu.sums import Sums
from bitlathe.kernels.problems.geometry import Geometry, phases
from bitlathe.kernels.steps import Slot

POINTS = 16
_DEPTH = 256  # input channels that are staged, and summed in 32 bits, at once
# A transformed weight is a sum of up to nine codes: 256 * (9 * 128) * 7281 is just under 2**31.
_ROUNDING = Route("winograd", limit=7281)
_BOX_BYTES = 128 << 10  # of encoded tiles
_FEWEST_TILES = 32  # with fewer, transforming the filter for each box costs more than misses do
_MOST_TILES = 64


def _of_inputs(d: Sequence[Value]) -> list[Value]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _of_weights(g: Sequence[Value]) -> list[Value]:
    """The middle two are doubled, to stay whole. `_of_products` halves them."""
    ends = g[0] + g[2]
    return [g[0], ends + g[1], ends - g[1], g[2]]


def _of_products(m: Sequence[Value]) -> list[Value]:
    multiply_add = m[0].builder.multiply_add
    return [multiply_add(m[1] + m[2], 0.5, m[0]), multiply_add(m[1] - m[2], 0.5, -m[3])]


def _transformed(
    transform: Callable[[Sequence[Value]], list[Value]], size: int, at: Callable[[int], Value]
) -> list[Value]:
    """Along both axes of the square whose entries, in row-major order, `at` gives."""
    rows = [transform([at(row * size + i) for i in range(size)]) for row in range(size)]
    columns = [transform(column) for column in zip(*rows, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in row]


class _Slots(NamedTuple):
    point_pitch: Slot  # floats from one point's totals to the next
    # Regions:
    tile: Slot  # one transformed tile in float
    encoded: Slot
    stage: Slot
    totals: Slot


@dataclass(frozen=True)
class Winograd:
    weights: WeightFormat  # signed codes of up to 8 bits, with a scale for each row
    images: Images
    epilogue: ConvEpilogue = UNCHANGED

    @cached_property
    def arithmetic(self) -> Arithmetic:
        unfixed = replace(self.weights, static=False)  # a calibrated range is not the tiles'
        return Arithmetic(unfixed, _ROUNDING, INT16_PAIRS)

    def generate(self, v: Builder) -> None:
        frame = Frame(v, _Slots, self.images.blocks)
        images, inputs, outputs = self.images, frame.common.inputs, frame.common.outputs
        weights = PackedMatrix(
            self.weights,
            v.pointer(frame.addresses.weight, U8),
            frame.common.groups * outputs,
            9 * inputs,
        )
        window, scale = images.float_window(frame, weights), None
        if images.in_codes:
            levels = images.range(frame, weights)
            window = Window(frame, images.types[0], I16, levels.steps)
            scale = levels.scale
        width = self.arithmetic.tile(v.target).columns
        with frame.share(frame.common.groups, (outputs + (width - 1)) // width) as piece:
            first = piece.group * outputs + piece.stripe * width
            work = _Piece(piece.box, self.arithmetic, weights, first, width)
            with window.follow(piece):
                window.fill(piece.group * inputs, inputs)
                work.encode(window, scale)
            upcoming = v.variable(v.index(0))
            with v.loop(0, inputs, _DEPTH) as channel:
                depth = v.minimum(inputs - channel, _DEPTH)
                work.stage(channel, depth)
                work.multiply(channel, depth, upcoming)
            count = v.minimum(outputs - piece.stripe * width, width)
            stripe = Stripe(piece.box, images.types[1], first, count, width)
            with stripe.writing(self.epilogue) as put:
                work.finish(put)

    def launches(self, target: Target, geometry: Geometry) -> list[Launch]:
        inputs, width = geometry.inputs, self.arithmetic.tile(target).columns
        tile_bytes = row_stride(self.arithmetic, POINTS * inputs)
        tiles = min(max(_BOX_BYTES // tile_bytes, _FEWEST_TILES), _MOST_TILES)
        (phase,), blocks = phases(geometry), self.images.blocks
        tiling = Tiling(geometry, phase, blocks, 4 * tiles, spread(inputs), unit=2)
        point_pitch = spread(ceil_div(tiling.rows, 4) * width)
        own = _Slots(
            point_pitch,
            tile=Region(POINTS * inputs * F32.size),
            encoded=Region(tiling.rows // 4 * tile_bytes),
            stage=Region(POINTS * _point_words(width) * I16.size),
            totals=Region(POINTS * point_pitch * F32.size),
        )
        return [Launch(tiling, width, own)]


def _point_words(width: int) -> int:
    """A point's part of the stage. The spare line keeps the points in different cache sets."""
    return _DEPTH * width + LINE // I16.size


@dataclass(frozen=True)
class _Piece:
    """The work on `width` outputs of a box, from output `first` on."""

    box: Box
    arithmetic: Arithmetic
    weights: PackedMatrix
    first: Value
    width: int

    def encode(self, window: Window, scale: Value | None) -> None:
        """Each tile becomes one row: `[point][channel]`. A window of words comes with a scale."""
        frame, v = self.box.frame, self.box.frame.v
        pitches, inputs, lanes = frame.pitches, frame.common.inputs, v.lanes(window.type)
        offsets = [y * pitches[2] + x * pitches[3] for y, x in product(range(4), repeat=2)]
        tile = v.variable(v.index(0))
        with loops(v, self.box.lengths, (1, 1, 2, 2)) as indices:
            row = self._tile(tile.value)
            points = frame.memory(frame.own.tile, F32) if scale is None else row.codes(0)
            with v.loop(0, inputs, lanes) as channel:
                corner = window.start + dot(indices, pitches) + channel
                values = _transformed(_of_inputs, 4, lambda i: (corner + offsets[i]).load(lanes))
                for point, value in enumerate(values):
                    (points + point * inputs + channel).store(value)
            if scale is None:
                encode_row(v, lambda column: (points + column).load(BLOCK), row)
            else:
                row.scale_and_sum(v.index(0)).store(scale)
            tile.value += 1

    def stage(self, channel: Value, depth: Value) -> None:
        frame, v = self.box.frame, self.box.frame.v
        weights, lanes = self.weights, min(v.lanes(), PANEL)
        with v.loop(0, depth, BLOCK) as done, v.loop(0, self.width, lanes) as output:
            panel = v.minimum((self.first + output) // PANEL, weights.panels - 1)
            decoded = Decoded(self.arithmetic, [weights.strip(panel, output % PANEL, lanes)])
            taps = [decoded.block(tap * frame.common.inputs + channel + done) for tap in range(9)]
            for within in range(0, BLOCK, INT16_PAIRS.depth):
                codes = [tap(within, 0) for tap in taps]
                for point, words in enumerate(_transformed(_of_weights, 3, codes.__getitem__)):
                    (self._staged(point, done + within) + output).store(words.view(U32))

    def multiply(self, channel: Value, depth: Value, fetched: Variable) -> None:
        """Add the staged channels to the totals, and meanwhile fetch the next stripe's weights."""
        frame, v, lanes = self.box.frame, self.box.frame.v, min(self.box.frame.v.lanes(), PANEL)
        vectors, tallest = self.width // lanes, self.arithmetic.tile(v.target).rows
        samples, planes, height, width = self.box.lengths
        tiles = samples * planes * ((height + 1) >> 1) * ((width + 1) >> 1)
        stripe_bytes = self.weights.panel_bytes * (self.width // PANEL)
        following = self.weights.start + (self.first // self.width + 1) * stripe_bytes

        def operand(staged: Pointer, within: int, vector: int) -> Value:
            return (staged + (within // 2 * self.width + vector * lanes)).load(lanes).view(I16)

        with v.loop(POINTS) as point:
            column = point * frame.common.inputs + channel
            for tile, count in row_tiles(v, tiles, tallest):
                rows = [self._tile(tile).from_row(row).codes(column) for row in range(count)]
                sums = Sums(v, INT16_PAIRS, count, vectors, lanes)
                with v.loop(0, depth, BLOCK) as done:
                    (following + fetched.value).prefetch(level=2)
                    fetched.value = v.minimum(fetched.value + LINE, stripe_bytes)
                    operands = partial(operand, self._staged(point, done))
                    sums.add(
                        [row + done for row in rows], operands, range(0, BLOCK, INT16_PAIRS.depth)
                    )
                own = self._totals(point, tile)
                places = {
                    (row, vector): own + (row * self.width + vector * lanes)
                    for row, vector in product(range(count), range(vectors))
                }
                with v.when(channel.equals(0)):
                    for key, place in places.items():
                        place.store(sums[key].to(F32))
                with v.when(channel > 0):
                    for key, place in places.items():
                        place.store(place.load(lanes) + sums[key].to(F32))

    def finish(self, put: Put) -> None:
        v, (_, planes, height, width) = self.box.frame.v, self.box.lengths
        strips = self.weights.strips(v, self.first // PANEL, self.width)
        scales = v.join([strip.scaling(v.index(0)).scale for strip in strips])
        tile, lanes = v.variable(v.index(0)), v.lanes()
        with loops(v, self.box.lengths, (1, 1, 2, 2)) as (sample, plane, y, x):
            # One register's width at a time, or the sixteen points would not fit in registers.
            parts = [
                _transformed(_of_products, 4, partial(self._total, tile.value, lane, lanes))
                for lane in range(0, self.width, lanes)
            ]
            tile_scale = self._tile(tile.value).scale_and_sum(v.index(0)).load()
            corner = ((sample * planes + plane) * height + y) * width + x
            for (down, right), *totals in zip(product((0, 1), repeat=2), *parts, strict=True):
                with v.when((y + down < height) & (x + right < width)):
                    put(corner + down * width + right, v.join(totals) * scales * tile_scale)
            tile.value += 1

    def _tile(self, tile: Value) -> EncodedRows:
        frame = self.box.frame
        rows = EncodedRows(
            self.arithmetic, frame.memory(frame.own.encoded, U8), POINTS * frame.common.inputs
        )
        return rows.from_row(tile)

    def _staged(self, point: Index, channel: Value) -> Pointer:
        """U32: this channel's weight and the next one's, for each output."""
        start = self.box.frame.memory(self.box.frame.own.stage, I16) + point * _point_words(
            self.width
        )
        return (start + channel * self.width).view(U32)

    def _totals(self, point: Index, tile: Value) -> Pointer:
        frame = self.box.frame
        pitch: Value = frame.own.point_pitch
        return frame.memory(frame.own.totals, F32) + point * pitch + tile * self.width

    def _total(self, tile: Value, lane: int, lanes: int, point: int) -> Value:
        return (self._totals(point, tile) + lane).load(lanes)
