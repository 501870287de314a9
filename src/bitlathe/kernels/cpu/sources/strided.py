"""A plain matrix of floats or of int8, with any strides, as a source for the matmul.

The product wants, for each *step* of the sum, a vector with 32 bits for each output. If the outputs
are contiguous in memory, that is a load, with neighbouring columns interleaved where they are
narrower than 32 bits. If the columns are, a square of steps and outputs is loaded and transposed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from bitlathe.formats.catalog import BFLOAT16, number_named
from bitlathe.formats.panels import BLOCK
from bitlathe.formats.routes import ROUTES
from bitlathe.formats.weights import WeightFormat
from bitlathe.jit.shuffles import interleaved, transposed
from bitlathe.jit.sizes import CACHE_LINE, ceil_div, round_up
from bitlathe.jit.types import F32, I32, U8, U32, Type
from bitlathe.jit.values import Index, Value
from bitlathe.kernels.cpu.activations import EncodedRows, store_span
from bitlathe.kernels.cpu.decode import Scaling
from bitlathe.kernels.cpu.operands import BlockOperands, Stage, Staged
from bitlathe.kernels.cpu.products import Arithmetic, Product
from bitlathe.kernels.cpu.sources.source import Correction
from bitlathe.kernels.cpu.strided_matrix import StridedMatrix

_COLUMNS_AHEAD = 128  # of a stream, which are prefetched


def plain_arithmetic(product: Product) -> Arithmetic:
    """With no scales on either side: floats are summed in float32, and int8 exactly in int32."""
    if product.sum.is_float:
        floats = WeightFormat(BFLOAT16, None, offset=False, scale_dtype=torch.float32)
        return Arithmetic(floats, ROUTES["dequantize"], product)
    integers = WeightFormat(number_named("int8"), None, offset=False, scale_dtype=torch.float32)
    return Arithmetic(integers, ROUTES["int8"], product, torch.int32)


class StridedStripe:
    """Streamed, it is its own `Operands`, which pass through a stage of one block."""

    in_memory: ClassVar = True

    def __init__(self, arithmetic: Arithmetic, weights: StridedMatrix, first: Value) -> None:
        self._v = v = first.builder
        self._arithmetic, self._tile = arithmetic, arithmetic.tile(v.target)
        self._matrix = weights.from_corner(first, 0)
        self.lanes, self.vectors = v.lanes(), self._tile.columns // v.lanes()

    def streamed(self, rows: Value, *, reads_ahead: bool) -> "StridedStripe":
        return self

    def block(self, column: Value) -> BlockOperands:
        v, outputs = self._v, self._tile.columns
        room = v.stack(U8, BLOCK * outputs * self._arithmetic.product.weight.size + CACHE_LINE)
        buffer = v.pointer(round_up(room.address, CACHE_LINE), U8)
        staged = Staged(Stage(self._arithmetic, outputs), buffer, column)
        self.stream_into(staged, column)
        return staged.block(column)

    def scaling(self, column: Value, vector: int) -> Scaling:
        return Scaling(self._v.constant(1, F32, self.lanes), None)

    def stream_into(self, staged: Staged, column: Value) -> None:
        """Stage the block at `column`, and prefetch a later one."""
        self._prefetch(column + _COLUMNS_AHEAD, BLOCK, self._v.index(0), 1)
        self.copy(staged, column, column + BLOCK)

    def fill(self, staged: Staged, stop: Value) -> None:
        self.copy(staged, staged.first, stop)

    def fetching(self, staged: Staged, stop: Value, first: Value, rows: Value) -> Staged:
        height = self._tile.rows
        self._prefetch(stop, staged.stage.columns, first // height, ceil_div(rows, height))
        return staged

    def correction(self, rows: Callable[[], Sequence[EncodedRows]]) -> Correction:
        return lambda row, totals: totals

    def copy(self, staged: Staged, first: Value, stop: Value) -> None:
        """These columns, into their place in the stage."""
        v, lanes, depth = self._v, self.lanes, self._arithmetic.product.depth
        steps, by_columns = min(lanes, BLOCK // depth), self._matrix.column_stride.equals(1)

        def store(column: Value, vector: Value, square: Sequence[Value]) -> None:
            for step, weights in enumerate(square):
                staged.place(column, step * depth, vector).store(weights)

        with (
            v.when(by_columns),
            v.loop(self.vectors) as vector,
            v.loop(first, stop, steps * depth) as column,
        ):
            rows = self._matrix.from_corner(vector * lanes, column).load(lanes, steps * depth)
            words = [self._operand(row) for row in rows]
            store(column, vector, transposed([v.join(words[n::steps]) for n in range(steps)]))
        with (
            v.when(~by_columns),
            v.loop(first, stop, steps * depth) as column,
            v.loop(self.vectors) as vector,
        ):
            corner = self._matrix.from_corner(vector * lanes, column).transposed()
            columns = corner.load(steps * depth, lanes)
            together = (columns[step * depth :][:depth] for step in range(steps))
            store(column, vector, [self._operand(interleaved(each)) for each in together])

    def _operand(self, weights: Value) -> Value:
        converted, lift = weights.to(self._arithmetic.product.weight), self._arithmetic.bias_code
        return (converted + lift if lift else converted).view(U32)

    def _prefetch(self, column: Value, columns: int, part: Value, parts: Index) -> None:
        """One of equal parts of the columns from `column` on, or past the last of the next stripe.

        They lie in short runs that are far apart, which no processor foresees.
        """
        v, matrix, outputs = self._v, self._matrix, self._tile.columns
        wraps = column >= matrix.columns
        start = matrix.at(
            v.select(wraps, v.index(outputs), 0),
            v.select(wraps, column - round_up(matrix.columns, BLOCK), column),
        )
        by_columns = matrix.column_stride.equals(1)
        for condition, runs, stride, length in (
            (by_columns, outputs, matrix.row_stride, columns),
            (~by_columns, columns, matrix.column_stride, outputs),
        ):
            share = ceil_div(v.index(runs), parts)
            stop = v.minimum((part + 1) * share, runs)
            with v.when(condition), v.loop(part * share, stop) as run:
                for offset in range(0, length, CACHE_LINE // start.type.size):
                    (start + (run * stride + offset)).prefetch(level=2)


@dataclass(frozen=True)
class Strided:
    """It goes with `plain_arithmetic`. `x` may have any strides too, and is only converted."""

    type: Type

    def stripe(self, arithmetic: Arithmetic, weights: StridedMatrix, first: Value) -> StridedStripe:
        return StridedStripe(arithmetic, weights, first)

    def encode(self, x: StridedMatrix, encoded: EncodedRows, weights: StridedMatrix) -> None:
        v, arithmetic, columns = x.start.builder, encoded.arithmetic, encoded.padded_columns
        activation, side = arithmetic.product.activation, v.lanes()
        by_columns = x.column_stride.equals(1)
        with v.when(by_columns), v.loop(x.rows) as row, v.loop(0, columns, BLOCK) as column:
            block = x.at(row, column).load(BLOCK, count=x.columns - column)
            encoded.from_row(row).codes(column).store(block.to(activation))
        with (
            v.when(~by_columns),
            v.loop(0, columns, side) as column,
            v.loop(0, x.rows, side) as row,
        ):
            square = x.from_corner(row, column).transposed().load(side, side)
            wide = [line.to(I32 if arithmetic.is_integer else F32) for line in square]
            for offset, line in enumerate(transposed(wide)):
                with v.when(row + offset < x.rows):
                    encoded.from_row(row + offset).codes(column).store(line.to(activation))
        if arithmetic.needs_activation_sums:
            with v.loop(x.rows) as row, v.loop(0, columns, arithmetic.span) as first:
                own = encoded.from_row(row)
                store_span(v, lambda at: own.codes(at).load(BLOCK), own, first, v.constant(1, F32))
