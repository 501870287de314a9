"""The loops around the micro-kernel: a band of encoded rows times one stripe of weights.

In the terms of BLIS, a *stripe* is NR outputs, a *band* is MC rows and a *stage* is KC columns.

With few rows, memory is the limit: each weight is decoded in registers as it streams by. With many,
arithmetic is: a stage of weights is decoded once, and stays in cache while all rows pass over it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from bitlathe.formats.weights import WeightFormat
from bitlathe.jit.builder import Builder
from bitlathe.jit.scratch import aligned
from bitlathe.jit.targets import Target, Tile
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.activations import EncodedRows
from bitlathe.kernels.cpu.matrix_tile import matrix_heights, matrix_unit, multiply_on_unit
from bitlathe.kernels.cpu.operands import Operands, Stage, Staged
from bitlathe.kernels.cpu.products import Arithmetic
from bitlathe.kernels.cpu.sources import WeightStripe
from bitlathe.kernels.cpu.tile import multiply_tile

FEW_ROWS = 4
BAND_ROWS = 192  # rows that share a stage, at most; their totals share the cache with it
TALL_BAND_ROWS = 256  # for weights that are transposed into the stage, which costs more

# Takes a row's number and its totals. They are as wide as the tile, so may pass the last output.
Put = Callable[[Value, Value], None]


def most_streamed_rows(weights: WeightFormat) -> int:
    """Narrow integers decode in two instructions, so doing that twice is cheaper than staging."""
    return 2 * FEW_ROWS if weights.has_integer_codes and weights.number.bits <= 4 else FEW_ROWS


def thread_scratch_bytes(target: Target, arithmetic: Arithmetic, band: int = BAND_ROWS) -> int:
    outputs = arithmetic.tile(target).columns
    return aligned(Stage(arithmetic, outputs).size) + band * outputs * arithmetic.total.size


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
    """`rows` of `activations`, at most a band, times the transpose of `weights`."""

    v: Builder
    activations: EncodedRows
    rows: Value
    weights: WeightStripe
    put: Put
    scratch: Pointer  # U8, `thread_scratch_bytes` of this thread's own

    @property
    def arithmetic(self) -> Arithmetic:
        return self.activations.arithmetic

    @property
    def tile(self) -> Tile:
        return self.arithmetic.tile(self.v.target)

    def stream(self, *, reads_ahead: bool = True) -> None:
        """For few rows. Prefetching only takes load slots if the weights are already in cache."""
        if 1 in matrix_heights(self.v.target, self.arithmetic):
            self.stage()
        else:
            operands = self.weights.streamed(self.rows, reads_ahead=reads_ahead)
            self.pass_over(operands, min(self.tile.rows, FEW_ROWS))

    def pass_over(self, operands: Operands, tallest: int) -> None:
        """Each tile of rows reads all columns of `operands`."""
        v, totals = self.v, self.scratch.view(self.arithmetic.total)
        for row, height in row_tiles(v, self.rows, tallest):
            rows, columns = self._rows(row, height), self.activations.padded_columns
            multiply_tile(v, rows, operands, totals, v.index(0), columns)
            self._finish(totals, row, height)

    def stage(self) -> None:
        """For many rows."""
        v, outputs, columns = self.v, self.tile.columns, self.activations.padded_columns
        stage, on_unit = Stage(self.arithmetic, outputs), matrix_heights(v.target, self.arithmetic)
        heights = on_unit if 1 in on_unit else (*on_unit, self.tile.rows)
        totals = (self.scratch + aligned(stage.size)).view(self.arithmetic.total)
        with (
            matrix_unit(v, self.arithmetic) as unit,
            v.loop(0, columns, stage.columns) as first,
        ):
            stop = v.minimum(first + stage.columns, columns)
            staged = Staged(stage, self.scratch, first)
            self.weights.fill(staged, stop)
            for row, height in row_tiles(v, self.rows, *heights):
                own = totals + row * outputs
                if unit and height in on_unit:
                    multiply_on_unit(
                        unit, self.activations.from_row(row), height, staged, own, stop
                    )
                else:
                    weights = self.weights.fetching(staged, stop, row, self.rows)
                    multiply_tile(v, self._rows(row, height), weights, own, first, stop)
                with v.when(stop.equals(columns)):
                    self._finish(own, row, height)

    def _rows(self, first: Value, height: int) -> list[EncodedRows]:
        top = self.activations.from_row(first)
        return [top.from_row(row) for row in range(height)]

    def _finish(self, totals: Pointer, first: Value, height: int) -> None:
        outputs = self.tile.columns
        correct = self.weights.correction(partial(self._rows, first, height))
        with self.v.loop(height) as row:
            self.put(first + row, correct(row, (totals + row * outputs).load(outputs)))
