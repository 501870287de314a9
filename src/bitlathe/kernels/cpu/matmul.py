"""The loops around the micro-kernel: encoded rows times a packed matrix, into an epilogue.

With few rows, memory is the limit: each weight is decoded in registers as it streams by. With many,
arithmetic is: a stage of weights is decoded once, and stays in cache while all rows pass over it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from bitlathe.formats.panels import BLOCK, LINE, PANEL
from bitlathe.jit.builder import Builder
from bitlathe.jit.scratch import aligned
from bitlathe.jit.sizes import ceil_div
from bitlathe.jit.targets import Target, Tile
from bitlathe.jit.types import F32
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.activations import EncodedRows
from bitlathe.kernels.cpu.decode import PackedMatrix
from bitlathe.kernels.cpu.matrix_tile import HEIGHTS, matrix_tile
from bitlathe.kernels.cpu.operands import Decoded, Stage, Staged
from bitlathe.kernels.cpu.products import Arithmetic
from bitlathe.kernels.cpu.refinements import expand
from bitlathe.kernels.cpu.tile import multiply_tile

FEW_ROWS = 4
BAND_ROWS = 192  # rows that share a stage, at most; their totals share the cache with it
_SHORTEST_STREAM = 64 << 10  # bytes; prefetching starts afresh with every run that a thread claims

# Given a tile's first output, returns what to do with each row and its vector of F32 totals. The
# vector is as wide as the tile, so it may reach past the last output.
Epilogue = Callable[[Value], Callable[[Value, Value], None]]


def tile_for(target: Target, arithmetic: Arithmetic) -> Tile:
    return target.tiles[arithmetic.product.primitive]


def thread_scratch_bytes(target: Target, arithmetic: Arithmetic) -> int:
    outputs = tile_for(target, arithmetic).columns
    return aligned(Stage(arithmetic, outputs).size) + BAND_ROWS * outputs * F32.size


def row_tiles(v: Builder, rows: Value, *tall: int) -> Iterator[tuple[Value, int]]:
    """Cover `rows` with tiles of these heights, then of ever smaller powers of two.

    Yields each height once, inside a loop over its tiles' first rows.
    """
    done = v.variable(v.index(0))

    def fits(height: int) -> Value:
        return done.value + height <= rows

    for height in (*tall, *(1 << bit for bit in reversed(range((tall[-1] - 1).bit_length())))):
        with v.repeat(partial(fits, height)):
            yield done.value, height
            done.value += height


@dataclass(frozen=True)
class Matmul:
    """`rows` of `activations` times `weights` transposed. Each method is one thread's part."""

    v: Builder
    activations: EncodedRows
    rows: Value
    weights: PackedMatrix
    epilogue: Epilogue
    scratch: Pointer  # U8, `thread_scratch_bytes` of this thread's own

    @property
    def arithmetic(self) -> Arithmetic:
        return self.activations.arithmetic

    @property
    def tile(self) -> Tile:
        return tile_for(self.v.target, self.arithmetic)

    @property
    def stripes(self) -> Value:
        """A stripe is one tile's width of outputs."""
        return (self.weights.rows + (self.tile.columns - 1)) // self.tile.columns

    def share_few_rows(self) -> None:
        shortest = ceil_div(self.v.index(_SHORTEST_STREAM), self.weights.panel_bytes)
        with self.v.claim(self.stripes, at_least=shortest) as stripe:
            self.stream_stripe(stripe)

    def share_many_rows(self) -> None:
        """Threads take runs of stripes; rows are cut finer only if stripes are too few."""
        v, height = self.v, self.tile.rows
        wanted = v.maximum(ceil_div(self.rows, BAND_ROWS), ceil_div(v.threads, self.stripes))
        band = v.minimum(ceil_div(self.rows, wanted * height) * height, BAND_ROWS)
        with v.claim(ceil_div(self.rows, band) * self.stripes) as piece:
            first_row = piece // self.stripes * band
            rows = v.minimum(band, self.rows - first_row)
            self.stage_stripe(piece % self.stripes, first_row, rows)

    def stream_stripe(self, stripe: Value) -> None:
        v, totals, decoded = self.v, self.scratch.view(F32), self._decoded(stripe)
        finish = self._finisher(stripe, decoded)
        for row, height in row_tiles(v, self.rows, min(self.tile.rows, FEW_ROWS)):
            self._clear(totals, height)
            rows = self._rows(row, height)
            multiply_tile(v, rows, decoded, totals, v.index(0), self.weights.padded_columns)
            finish(totals, row, height)

    def stage_stripe(self, stripe: Value, first_row: Value, rows: Value) -> None:
        """At most `BAND_ROWS` rows."""
        v, outputs, columns = self.v, self.tile.columns, self.weights.padded_columns
        stage, decoded = Stage(self.arithmetic, outputs), self._decoded(stripe)
        totals = (self.scratch + aligned(stage.size)).view(F32)
        finish = self._finisher(stripe, decoded)
        with (
            matrix_tile(v, self.arithmetic, outputs) as matrix,
            v.loop(0, columns, stage.columns) as first,
        ):
            stop = v.minimum(first + stage.columns, columns)
            staged = Staged(stage, self.scratch, first, decoded.lanes)
            staged.fill(v, decoded, stop)
            for row, height in row_tiles(v, rows, *(HEIGHTS if matrix else ()), self.tile.rows):
                own = totals + row * outputs
                with v.when(first.equals(0)):
                    self._clear(own, height)
                tile_rows = self._rows(first_row + row, height)
                if matrix and height in HEIGHTS:
                    matrix.multiply(tile_rows[0], height, staged, own, stop)
                else:  # each tile fetches its own slice of the next stage's weights from memory
                    fetched = row // self.tile.rows * (stop - first) * (LINE // BLOCK)
                    weights = replace(staged, upcoming=decoded.strips[0].block(stop) + fetched)
                    multiply_tile(v, tile_rows, weights, own, first, stop)
                with v.when(stop.equals(columns)):
                    finish(own, first_row + row, height)

    def _decoded(self, stripe: Value) -> Decoded:
        outputs = self.tile.columns
        strips = self.weights.strips(self.v, stripe * (outputs // PANEL), outputs)
        return Decoded(self.arithmetic, strips)

    def _rows(self, first: Value, height: int) -> list[EncodedRows]:
        top = self.activations.from_row(first)
        return [top.from_row(row) for row in range(height)]

    def _clear(self, totals: Pointer, height: int) -> None:
        totals.store(self.v.constant(0, F32, height * self.tile.columns))

    def _finisher(self, stripe: Value, decoded: Decoded) -> Callable[[Pointer, Value, int], None]:
        """What completes a tile's totals, given its first row and height, and hands them over."""
        v, outputs = self.v, self.tile.columns
        hand_over = self.epilogue(stripe * outputs)
        scale = None
        if self.arithmetic.scales_last:
            scale = v.join([decoded.scaling(v.index(0), i).scale for i in range(decoded.vectors)])

        def finish(totals: Pointer, first: Value, height: int) -> None:
            low_rank = None
            if self.weights.format.rank:
                projections = [row.projection() for row in self._rows(first, height)]
                low_rank = expand(v, self.weights, projections, stripe * outputs, outputs)
            with v.loop(height) as row:
                total = (totals + row * outputs).load(outputs)
                if scale is not None:
                    total *= scale
                if low_rank is not None:
                    total += (low_rank + row * outputs).load(outputs)
                hand_over(first + row, total)

        return finish
