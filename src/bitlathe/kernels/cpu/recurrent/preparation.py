"""What Python works out before an eager call of the time loop, as steps that a plan runs first."""

from dataclasses import dataclass
from functools import reduce
from operator import add

from bitlathe.formats.panels import BLOCK, PANEL
from bitlathe.formats.routes import SMALLEST_ABSMAX
from bitlathe.formats.weights import WeightFormat
from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.math.pieces import ROUNDER
from bitlathe.jit.types import F32, F64, I64, U8
from bitlathe.jit.values import Value
from bitlathe.kernels.cpu.decode import Block, PackedMatrix
from bitlathe.kernels.cpu.recurrent.encoders import on_grid
from bitlathe.kernels.problems.recurrent import MIDDLE_CODE, TOP_CODE

BAD_SCHEDULE = 2  # noted in a plan's `fault`, where 1 means an index out of range


@dataclass(frozen=True)
class StepStarts:
    """`Schedule.starts` of a `PackedSequence`. If its counts are bad, no step has any rows."""

    arguments = Arguments("counts", "starts", "fault", "steps", "batch", "tokens")

    def __str__(self) -> str:
        return "the first row of each step"

    def generate(self, v: Builder) -> None:
        counts, starts, fault = (
            self.arguments.pointer(v, n, I64) for n in self.arguments.names[:3]
        )
        steps, batch, tokens = (self.arguments.integer(v, n) for n in self.arguments.names[3:])
        with v.when(v.thread.equals(0)):
            total, earlier, flaws = (v.variable(x) for x in (v.index(0), batch, v.index(0)))
            with v.loop(steps) as step:
                count = (counts + step).load()
                (starts + step).store(total.value)
                flaws.value += v.select((count < 1) | (count > earlier.value), v.index(1), 0)
                total.value, earlier.value = total.value + count, count
            (starts + steps).store(total.value)
            with v.when(
                (flaws.value > 0) | total.value.differs(tokens) | counts.load().differs(batch)
            ):
                for slot, number in enumerate((v.index(BAD_SCHEDULE), batch, tokens)):
                    (fault + slot).store(number)
                with v.loop(steps + 1) as step:
                    (starts + step).store(v.index(0))


@dataclass(frozen=True)
class Compensation:
    """For a static matrix: `unsigned_grid`, and the bias with what cancels the shift folded in."""

    format: WeightFormat

    arguments = Arguments("weight", "bias", "grid", "folded", "outputs", "columns")

    def __str__(self) -> str:
        return f"zero-point compensation for {self.format}"

    def generate(self, v: Builder) -> None:
        bias, grid, folded = (self.arguments.pointer(v, n, F32) for n in self.arguments.names[1:4])
        outputs, columns = (self.arguments.integer(v, n) for n in self.arguments.names[4:])
        matrix = PackedMatrix(
            self.format, self.arguments.pointer(v, "weight", U8), outputs, columns
        )
        ends = matrix.extra("input_range").load(2).to(F64)
        low = v.minimum(v.reduce(ends, v.minimum), 0.0)
        scale = float(TOP_CODE) / (v.maximum(v.reduce(ends, v.maximum), SMALLEST_ABSMAX) - low)
        scale, shift = scale.to(F32), ROUNDER[F64] - low * scale - ROUNDER[F64]
        with v.when(v.thread.equals(0)):
            grid.store(v.join([scale, shift.to(F32)]))
        lanes = min(v.lanes(), PANEL)
        with v.loop(*v.share(matrix.panels)) as panel, v.loop(0, PANEL, lanes) as row:
            first = panel * PANEL + row
            with v.when(first < outputs):
                sums = _row_sums(v, matrix, panel, row, lanes)
                total = v.variable((sums * (float(MIDDLE_CODE) - shift) / scale.to(F64)).to(F32))
                with v.when(bias.address.differs(0)):
                    total.value += (bias + first).load(lanes, count=outputs - first)
                (folded + first).store(total.value, count=outputs - first)


def _row_sums(v: Builder, matrix: PackedMatrix, panel: Value, row: Value, lanes: int) -> Value:
    strip, sums = matrix.strip(panel, row, lanes), v.variable(v.constant(0, F64, lanes))
    whole = matrix.columns & -BLOCK

    def weights(column: Value) -> list[Value]:
        return [*map(Block(strip, column, None).weights, range(BLOCK))]

    with v.loop(0, whole, BLOCK) as column:
        block = weights(column)
        sums.value += reduce(add, (reduce(add, block[n::4]) for n in range(4))).to(F64)
    with v.when(whole < matrix.columns):  # with an offset, the padding is not zero
        for within, each in enumerate(weights(whole)):
            with v.when(whole + within < matrix.columns):
                sums.value += each.to(F64)
    return sums.value


@dataclass(frozen=True)
class OntoGrid:
    """Rounds a static layer's first state to what its u8 codes stand for."""

    arguments = Arguments("x", "grid", "out", "length")

    def __str__(self) -> str:
        return "rounding to u8"

    def generate(self, v: Builder) -> None:
        x, grid, out = (self.arguments.pointer(v, n, F32) for n in self.arguments.names[:3])
        first, stop = v.share(self.arguments.integer(v, "length"))
        with v.loop(first, stop, v.lanes()) as at:
            values = (x + at).load(v.lanes(), count=stop - at)
            (out + at).store(on_grid(values, grid), count=stop - at)
