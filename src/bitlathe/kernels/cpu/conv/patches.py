"""A convolution as a linear layer on patches, for every format and route.

A patch is a row like any other, with scales of its own unless calibration has fixed them.
Only one box of them exists at a time.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import add
from typing import NamedTuple

from bitlathe.formats.panels import BLOCK
from bitlathe.jit.builder import Builder
from bitlathe.jit.sizes import CACHE_LINE, ceil_div
from bitlathe.jit.targets import Target
from bitlathe.jit.types import F32, I8, U8
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.activations import EncodedRows, encode_row, row_stride, store_span
from bitlathe.kernels.cpu.code_range import CodeRange
from bitlathe.kernels.cpu.conv.binding import Launch
from bitlathe.kernels.cpu.conv.frame import Frame, Piece
from bitlathe.kernels.cpu.conv.images import Images
from bitlathe.kernels.cpu.conv.output import UNCHANGED, ConvEpilogue, Stripe
from bitlathe.kernels.cpu.conv.selection import SomeBlocks
from bitlathe.kernels.cpu.conv.slots import Region, Table
from bitlathe.kernels.cpu.conv.tiling import CHUNK, Tiling, spread
from bitlathe.kernels.cpu.conv.window import Window
from bitlathe.kernels.cpu.decode import PackedMatrix
from bitlathe.kernels.cpu.matmul import BAND_ROWS, Matmul, Put, thread_scratch_bytes
from bitlathe.kernels.cpu.products import Arithmetic
from bitlathe.kernels.cpu.sources import PackedStripe, Strided
from bitlathe.kernels.cpu.sources.source import WeightStripe
from bitlathe.kernels.cpu.strided_matrix import StridedMatrix
from bitlathe.kernels.problems.geometry import Geometry, Sweep, phases
from bitlathe.kernels.steps import Slot

_BOX_BYTES = 256 << 10  # of patches and of inputs read in place: they stay in the second cache
_FEWEST_ROWS = 100  # with fewer, decoding the weights for each box costs more than misses do


class _Slots(NamedTuple):
    columns: Slot
    kept_columns: Slot  # those of `kept_blocks`, a table of the blocks that are not skipped
    kept_blocks: Slot
    stripes: Slot  # that a group touches, at most
    copy_count: Slot
    copies: Slot  # a table that gathers a patch: each run's offset in the window, column and length
    is_one_run: Slot  # whether a patch needs no gathering
    fetched_lines: Slot  # of the next box, for each row of a stripe
    # Regions:
    matmul: Slot
    encoded: Slot
    patch: Slot


@dataclass(frozen=True)
class Patches:
    arithmetic: Arithmetic
    images: Images
    grouped: bool
    # A phase of a transposed convolution uses only some taps. Its patches have zeros for the
    # others, and with this set, whole blocks of those zeros are left out.
    skips_zeros: bool = False
    epilogue: ConvEpilogue = UNCHANGED
    source: Strided | None = None  # if the filter is a dense matrix of floats, and not packed

    def generate(self, v: Builder) -> None:
        frame = Frame(v, _Slots, self.images.blocks)
        outputs, width = frame.common.outputs, self.arithmetic.tile(v.target).columns
        packed = v.pointer(frame.addresses.weight, U8)
        all_outputs = frame.common.groups * outputs
        weights = PackedMatrix(self.arithmetic.weights, packed, all_outputs, frame.own.columns)
        if self.skips_zeros:
            weights = SomeBlocks.of(
                weights, frame.own.kept_columns, frame.table(frame.own.kept_blocks)
            )
        encoded = EncodedRows(
            self.arithmetic, frame.memory(frame.own.encoded, U8), weights.padded_columns
        )
        window, encode = self._encoder(frame, weights)
        blank, rows = frame.memory(frame.own.patch, window.type), encoded.from_row(1)
        with v.loop(0, weights.padded_columns, BLOCK) as column:
            (blank + column).store(window.zeros(BLOCK))
        if self._needs_compensation:
            encode(blank, encoded)

        with frame.share(frame.common.groups, frame.own.stripes) as piece:
            pixels = window.pixels(piece, piece.group * frame.common.inputs, frame.common.inputs)
            with v.when(piece.is_new), v.loop(piece.box.rows) as row:
                patch = _patch(window, pixels + (frame.origins + row).load())
                encode(patch, rows.from_row(row))
            # Groups are not padded, so one may start or end inside a stripe of the matrix.
            number = piece.group * outputs // width + piece.stripe
            first = v.maximum(number * width, piece.group * outputs)
            stop = v.minimum((number + 1) * width, (piece.group + 1) * outputs)

            def matmul(rows: EncodedRows, count: Value, put: Put) -> Matmul:
                own = _from_lane(v, first - number * width, put) if self.grouped else put
                filters = self._stripe(weights, number * width)
                return Matmul(v, rows, count, filters, own, frame.memory(frame.own.matmul, U8))

            with v.when(first < stop):
                stripe = Stripe(piece.box, self.images.types[1], first, stop - first, width)
                if self._needs_compensation:
                    kept = v.stack(F32, width)
                    matmul(encoded, v.index(1), lambda _, x: kept.store(x)).stream()
                    stripe = replace(stripe, compensation=kept.load(width))
                with stripe.writing(self.epilogue) as put:
                    count, put = piece.box.rows, _fetching_next_box(piece, pixels, put)
                    matmul(rows, count, put).stage()

    def _stripe(self, weights: PackedMatrix, first: Value) -> WeightStripe:
        if self.source is None:
            return PackedStripe(self.arithmetic, weights, first)
        start, one = weights.start.view(self.source.type), first.builder.index(1)
        plain = StridedMatrix(start, weights.rows, weights.columns, weights.columns, one)
        return self.source.stripe(self.arithmetic, plain, first)

    @property
    def _needs_compensation(self) -> bool:
        """Whether zero has another code than zero. That adds to every patch's totals those of a
        patch of zeros, which is kept as a row of its own."""
        return self.arithmetic.route.has_zero_point or self.arithmetic.product.activation == U8

    def _encoder(
        self, frame: Frame, weights: PackedMatrix
    ) -> tuple[Window, Callable[[Pointer, EncodedRows], None]]:
        """The window, and what makes a row from a patch of its elements."""
        v, images, source = frame.v, self.images, self.images.types[0]
        if images.fixed is None:
            return Window(frame, source, F32), lambda patch, row: encode_row(
                v, lambda column: (patch + column).load(BLOCK), row, weights
            )
        levels = images.range(frame, weights)
        encode = partial(_encode_within, levels)
        if images.in_codes:
            return Window(frame, source, I8, levels.codes, levels.zero_code), encode
        return Window(frame, source, F32), encode

    def launches(self, target: Target, geometry: Geometry) -> list[Launch]:
        return [self._launch(target, geometry, phase) for phase in phases(geometry)]

    def _launch(self, target: Target, geometry: Geometry, phase: tuple[Sweep, ...]) -> Launch:
        arithmetic, inputs, outputs = self.arithmetic, geometry.inputs, geometry.outputs
        width = arithmetic.tile(target).columns
        in_use = math.prod(len(sweep.taps) for sweep in phase) * inputs
        pixel_bytes = inputs * self.images.types[0].size * self._can_read_in_place(geometry)
        fitting = _BOX_BYTES // (row_stride(arithmetic, in_use) + 2 * pixel_bytes)
        pixels = min(max(fitting, _FEWEST_ROWS), BAND_ROWS)
        tiling = Tiling(geometry, phase, self.images.blocks, pixels, spread(inputs))

        taps = tiling.taps()
        kept = self._kept_blocks(geometry, list(taps))
        columns = len(kept) * BLOCK if self.skips_zeros else geometry.columns
        moved_to = {start: index * BLOCK for index, start in enumerate(kept)}
        copies: list[list[int]] = []
        for tap, offset in taps.items():
            within = tap * inputs % BLOCK
            column = moved_to[tap * inputs - within] + within
            if copies and offset - copies[-1][0] == column - copies[-1][1] == copies[-1][2]:
                copies[-1][2] += inputs
            else:
                copies.append([offset, column, inputs])

        is_one_run = copies == [[0, 0, len(kept) * BLOCK]]
        starts = range(0, geometry.groups * outputs, outputs)
        stripes = max(ceil_div(start % width + outputs, width) for start in starts)
        tiling = replace(tiling, in_place=is_one_run and self._can_read_in_place(geometry))
        is_a_line = tiling.in_place and tiling.cuts[-1].boxes > 1 and geometry.groups == 1
        own = _Slots(
            *(geometry.columns, columns, Table([*kept, 0]), stripes),
            *(len(copies), Table([n for copy in copies for n in copy]), is_one_run),
            fetched_lines=is_a_line * pixel_bytes // (CACHE_LINE * stripes),
            matmul=Region(thread_scratch_bytes(target, arithmetic)),
            encoded=Region((tiling.rows + 1) * row_stride(arithmetic, len(kept) * BLOCK)),
            patch=Region((len(kept) * BLOCK + CHUNK) * F32.size),
        )
        return Launch(tiling, width, own)

    def _can_read_in_place(self, geometry: Geometry) -> bool:
        """Whether each patch is one pixel of `x`, just as a window would hold it."""
        pixels = (
            axis.taps == 1 and not axis.padding and (axis.outputs - 1) * axis.stride < axis.size
            for axis in geometry.axes
        )
        images = self.images
        is_held = images.types[0] == (I8 if images.in_codes else F32) and images.blocks[0] is None
        return is_held and not geometry.transposed and all(pixels)

    def _kept_blocks(self, geometry: Geometry, taps: list[int]) -> list[int]:
        """Their first columns. Blocks that share a sum and a scale are kept together."""
        blocks = range(0, geometry.columns, BLOCK)
        if not self.skips_zeros:
            return list(blocks)
        unit = self.arithmetic.span if self.arithmetic.weights.group else BLOCK
        inputs, used = geometry.inputs, set[int]()
        for tap in taps:
            used.update(range(tap * inputs // unit, ceil_div((tap + 1) * inputs, unit)))
        return [start for start in blocks if start // unit in used] or [0]


def _patch(window: Window, origin: Pointer) -> Pointer:
    """A row's patch in whole blocks: where it lies if that is in one piece, or else gathered."""
    frame, v, lanes = window.frame, window.frame.v, CHUNK * F32.size // window.type.size
    patch, scattered = frame.memory(frame.own.patch, window.type), frame.own.is_one_run.equals(0)
    with v.when(scattered), v.loop(frame.own.copy_count) as index:
        copy = frame.table(frame.own.copies) + 3 * index
        offset, column, length = ((copy + field).load() for field in range(3))
        with v.loop(0, length, lanes) as done:
            (patch + column + done).store((origin + offset + done).load(lanes))
        (patch + column + length).store(window.zeros(lanes))  # where that ran over
    return v.either(scattered, patch, origin)


def _encode_within(levels: CodeRange, patch: Pointer, row: EncodedRows) -> None:
    v, scale = patch.builder, levels.scale
    if patch.type == F32:  # codes cannot be NaN, so the scale has to
        faults = v.variable(v.constant(0, F32, BLOCK))
        with v.loop(0, row.padded_columns, BLOCK) as column:
            faults.value = v.multiply_add((patch + column).load(BLOCK), 0.0, faults.value)
        scale += v.reduce(faults.value, add)

    def read(column: Value) -> Value:
        codes = levels.codes((patch + column).load(BLOCK))
        return codes ^ 128 if row.arithmetic.product.activation == U8 else codes

    with v.loop(0, row.padded_columns, row.arithmetic.span) as first:
        store_span(v, read, row, first, scale)


def _fetching_next_box(piece: Piece, pixels: Pointer, put: Put) -> Put:
    """`put`, which also asks for its share of the inputs that the next box will read in place."""
    frame, v, rows = piece.box.frame, piece.box.frame.v, piece.box.rows
    following, lines = (pixels + rows * frame.pitches[3]).view(U8), frame.own.fetched_lines
    share = following + piece.stripe * rows * lines * CACHE_LINE

    def put_and_fetch(row: Value, totals: Value) -> None:
        put(row, totals)
        with v.loop(row * lines, (row + 1) * lines) as line:
            (share + line * CACHE_LINE).prefetch(level=2)

    return put_and_fetch


def _from_lane(v: Builder, lane: Value, put: Put) -> Put:
    """`put`, with the totals moved down so that `lane` comes first."""

    def put_moved(row: Value, totals: Value) -> None:
        moved = v.variable(totals)
        with v.when(lane > 0):
            staging = v.stack(F32, 2 * totals.lanes)
            staging.store(v.join([totals, totals]))
            moved.value = (staging + lane).load(totals.lanes)
        put(row, moved.value)

    return put_moved
