"""One loop for a chain of pointwise operators and row reductions, over strided operands.

Each reduction is a pass along the row, which stays in cache, and a last pass writes the result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import add

import torch

from bitlathe.formats.panels import BLOCK
from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.types import F32, F64, U8
from bitlathe.jit.values import Index, Value
from bitlathe.kernels.cpu.activations import EncodedRows, encode_row, read_blocks
from bitlathe.kernels.cpu.decode import PackedMatrix
from bitlathe.kernels.cpu.fetching import fetch_ahead
from bitlathe.kernels.cpu.fused.evaluate import (
    Known,
    Row,
    computed_type,
    evaluate,
    larger,
    stored_type,
    uniform_parts,
)
from bitlathe.kernels.cpu.fused.indexing import Lanes
from bitlathe.kernels.cpu.products import Arithmetic
from bitlathe.kernels.expressions import REDUCTIONS, Expression, Operand

# Then each operand's address and step, the output's first. Then for each outer axis, innermost
# first, its size and each operand's stride; there is at least one such axis. The last three
# names serve encoding only.
ARGUMENTS = Arguments("rows", "length", "axes", "scratch", "weight", "outputs")

WORTH_SHARING = 1 << 13  # elements
_PIECE = 4096  # elements of a long row that a thread takes at once
_STEPS_IN_F32 = 64
_Use = Callable[[Value, Value, Value | None], None]  # a column, its values, and how many count
_FOLDS: dict[str, tuple[Callable[[Value, Value], Value], float]] = {
    "sum": (add, 0),
    "max": (larger, float("-inf")),
}


@dataclass(frozen=True)
class FusedLoop:
    value: Expression
    out: Operand
    encoding: Arithmetic | None = None  # rows are written as a matmul wants them

    def __str__(self) -> str:
        return f"{self.value}" + (f", to route {self.encoding.route.name}" if self.encoding else "")

    def generate(self, v: Builder) -> None:
        rows, length = ARGUMENTS.integer(v, "rows"), ARGUMENTS.integer(v, "length")
        whole_rows = self.value.reduces or self.encoding is not None
        pieces = v.index(1) if whole_rows else (length + (_PIECE - 1)) // _PIECE
        team = v.select(rows * length < WORTH_SHARING, v.index(1), v.threads)
        first, stop = (v.minimum(v.thread + n, team) * rows * pieces // team for n in (0, 1))
        # Finding a row takes divisions, so its successors on the innermost axis are stepped to.
        innermost = v.arguments + (len(ARGUMENTS.names) + 2 * (1 + len(self.value.sources)))
        item = v.variable(first)
        with v.repeat(lambda: item.value < stop):
            number, start = item.value // pieces, item.value % pieces * _PIECE
            operands, ahead = self._rows(v, number), innermost.load() - number % innermost.load()
            end = length if whole_rows else v.minimum(start + _PIECE, length)
            run = v.select(pieces > 1, v.index(1), v.minimum(ahead, stop - item.value))
            strides = [(innermost + (1 + n)).load() for n in range(len(operands))]
            with v.loop(run) as step:
                moved = [row.advanced(step * n) for row, n in zip(operands, strides, strict=True)]
                self._compute(_Passes(v, moved, start, end))
            item.value += run

    def _rows(self, v: Builder, number: Value) -> list[Row]:
        operands = [self.out, *sorted(self.value.sources, key=lambda source: source.number)]
        table = v.arguments + len(ARGUMENTS.names)
        offsets, rest = [v.variable(v.index(0)) for _ in operands], v.variable(number)
        with v.loop(ARGUMENTS.integer(v, "axes")) as axis:
            entry = table + 2 * len(operands) + axis * (1 + len(operands))
            position, rest.value = rest.value % entry.load(), rest.value // entry.load()
            for index, offset in enumerate(offsets):
                offset.value += position * (entry + (1 + index)).load()
        return [
            Row(operand, (table + 2 * n).load(), (table + (2 * n + 1)).load()).advanced(at.value)
            for n, (operand, at) in enumerate(zip(operands, offsets, strict=True))
        ]

    def _compute(self, passes: "_Passes") -> None:
        out = passes.rows[0]
        for part in uniform_parts(self.value):
            passes.settle(part)
        if self.encoding is not None:
            self._encode(passes, self.encoding)
        elif self.out.step == 0:
            out.write(0, passes.uniform[self.value])
        else:
            passes.sweep(self.value, partial(passes.write, out))

    def _encode(self, passes: "_Passes", arithmetic: Arithmetic) -> None:
        v, length = passes.v, passes.stop
        packed, outputs = ARGUMENTS.pointer(v, "weight", U8), ARGUMENTS.integer(v, "outputs")
        weights = PackedMatrix(arithmetic.weights, packed, outputs, length)
        columns = weights.padded_columns
        encoded = EncodedRows(arithmetic, v.pointer(passes.rows[0].address, U8), columns)
        if self.value.op == "load" and self.value.detail.step == 1:
            source = v.pointer(passes.rows[1].address, stored_type(self.value.dtype))
            encode_row(v, read_blocks(source, length), encoded, weights)
            return
        floats = ARGUMENTS.pointer(v, "scratch", F32) + v.thread * columns
        (floats + (columns - BLOCK)).store(v.constant(0, F32, BLOCK))
        passes.sweep(self.value, Row(Operand(0, torch.float32, 1), floats.address, length).write)
        encode_row(v, lambda column: (floats + column).load(BLOCK), encoded, weights)


class _Passes:
    """Passes along columns `start` to `stop` of one row."""

    def __init__(self, v: Builder, rows: list[Row], start: Value, stop: Value) -> None:
        self.v, self.rows, self.start, self.stop = v, rows, start, stop
        self.lanes = 2 * v.lanes()
        self.uniform: Known = {}

    def settle(self, part: Expression) -> None:
        """Compute a value that holds for the whole row."""
        v = self.v
        if part.op not in REDUCTIONS:
            self._evaluate(part, self.uniform, 0, None)
            return
        if part.op != "sum" or not part.dtype.is_floating_point:
            self.uniform[part] = self._folded(part, self.start, self.stop)
            return
        # A running float sum drifts once it dwarfs its terms, so only short runs are summed in F32.
        total, run = v.variable(v.constant(0, F64)), _STEPS_IN_F32 * self.lanes
        with v.loop(self.start, self.stop, run) as start:
            total.value += self._folded(part, start, v.minimum(start + run, self.stop)).to(F64)
        self.uniform[part] = total.value.to(F32)

    def _folded(self, part: Expression, start: Value, stop: Value) -> Value:
        v, (fold, neutral) = self.v, _FOLDS[part.op]
        total = v.variable(v.constant(neutral, computed_type(part.dtype), self.lanes))

        def gather(column: Value, values: Value, count: Value | None) -> None:
            if count is not None:
                inside = v.constant(list(range(self.lanes)), F32) < count.to(F32)
                values = v.select(inside, values, neutral)
            total.value = fold(total.value, values)

        self._sweep(part.operands[0], gather, start, stop)
        return v.reduce(total.value, fold)

    def write(self, out: Row, column: Value, values: Value, count: Value | None) -> None:
        self._fetch(out, column)
        out.write(column, values, count)

    def _fetch(self, row: Row, column: Value) -> None:
        if row.operand.step == 1 and not row.operand.counts:
            fetch_ahead(row.at(column), self.lanes)

    def sweep(self, value: Expression, use: _Use) -> None:
        self._sweep(value, use, self.start, self.stop)

    def _sweep(self, value: Expression, use: _Use, start: Value, stop: Value) -> None:
        v, lanes = self.v, self.lanes

        def step(column: Value, count: Value | None) -> None:
            for source in sorted(value.sources, key=lambda source: source.number):
                self._fetch(self.rows[source.number], column)
            values = self._evaluate(value, dict(self.uniform), column, count)
            use(column, v.broadcast(values, lanes), count)

        tail = stop - (stop - start & lanes - 1)
        with v.loop(start, tail, lanes) as column:
            step(column, None)
        with v.when(tail < stop):
            step(tail, stop - tail)

    def _evaluate(self, x: Expression, known: Known, column: Index, count: Value | None) -> Value:
        lanes = Lanes(self.rows, column, self.lanes, count)
        own = {"gather": lanes.gather, "checked": lanes.checked}
        return evaluate(self.v, x, known, lanes.read, own)
