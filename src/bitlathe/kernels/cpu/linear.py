"""The matmul driver as one step: `out = epilogue(x @ weights.T + bias)`, shared among threads.

It serves linear layers, eager or in a plan, and gemm. Several layers on the same rows can share the
step, and so can the *instances* of a batch. Threads claim *pieces*: one band times one stripe.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe.formats.panels import BLOCK, Panels
from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.sizes import CACHE_LINE, ceil_div, round_up
from bitlathe.jit.targets import Target
from bitlathe.jit.types import TYPE_OF, U8, Type
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.activations import EncodedRows, row_stride
from bitlathe.kernels.cpu.fetching import fetch_ahead
from bitlathe.kernels.cpu.fused.evaluate import Row, evaluate
from bitlathe.kernels.cpu.matmul import (
    BAND_ROWS,
    TALL_BAND_ROWS,
    Matmul,
    Put,
    most_streamed_rows,
    thread_scratch_bytes,
)
from bitlathe.kernels.cpu.products import Arithmetic
from bitlathe.kernels.cpu.sources import PACKED, Source
from bitlathe.kernels.cpu.strided_matrix import StridedMatrix
from bitlathe.kernels.expressions import Expression, Operand, Totals, load
from bitlathe.kernels.problems.linear import LinearCall
from bitlathe.kernels.steps import WORTH_SHARING, Argument, Code, NativeCall, Scratch, Slot, Step

_SHORTEST_STREAM = 32 << 10  # bytes; prefetching starts afresh with every run that a thread claims
_ROWS_AHEAD = 8  # of the epilogue, whose lines are fetched while more tiles are multiplied
_OWN_ROWS = 64  # fewer would not hide the time that a thread takes to fetch all the weights
_PRIVATE_BYTES = 4 << 20  # of rows that a thread encodes for itself; longer ones get a lower band


class MatrixSlots(NamedTuple):
    """Where a matrix lies. Strides count elements."""

    start: Slot
    row_stride: Slot = 0
    column_stride: Slot = 1
    instance_stride: Slot = 0

    def transposed(self) -> "MatrixSlots":
        return self._replace(row_stride=self.column_stride, column_stride=self.row_stride)


class Layer(NamedTuple):
    weights: MatrixSlots
    outputs: Slot
    out: MatrixSlots
    bias: Slot = None  # contiguous `[instances, outputs]`


# The block starts with these. Then come `x`, each operand of the epilogue, and each layer.
_HEAD = Arguments("instances", "rows", "columns", "layers", "band", "scratch", "thread_bytes")
_MATRIX = len(MatrixSlots._fields)
_LAYER = 2 + 2 * _MATRIX  # its outputs, bias, weights and out


@dataclass(frozen=True)
class Linear:
    """The kernel. Its sizes, strides and addresses are all run-time arguments."""

    arithmetic: Arithmetic
    dtype: torch.dtype  # of `x` and the bias
    epilogue: Expression  # of `Totals` and of operands, which are numbered from 1
    source: Source = PACKED
    few_rows: bool | None = None  # True streams up to `self._few`, False stages any, None picks
    is_encoded: bool = False  # an earlier step has encoded the rows, and `x` is their start
    # Each thread encodes the bands that it needs, where otherwise the team would encode all rows
    # together first. Several instances need this, unless `is_encoded`.
    by_bands: bool = False
    out_step: int | None = 1  # None if the columns of `out` are strided

    def step(
        self,
        target: Target,
        x: MatrixSlots,
        rows: Slot,
        columns: Slot,
        layers: Sequence[Layer],
        operands: Sequence[MatrixSlots] = (),
        instances: Slot = 1,
    ) -> Step:
        """Any of the sizes may be symbolic."""
        own, band, shared = self._driver_bytes(target), self._band, 0
        if not self.is_encoded:
            row_bytes = self._row_bytes(columns)
            if self.by_bands and isinstance(columns, int):
                band = max(min(band, _PRIVATE_BYTES // row_bytes), self._few)
            private = band if self.by_bands else self._few
            own += (min(private, rows) if isinstance(rows, int) else private) * row_bytes
            shared = 0 if self.by_bands else rows * row_bytes
        slots = [instances, rows, columns, len(layers), band, Scratch(own, shared), own, *x]
        slots += [slot for operand in operands for slot in operand]
        slots += [slot for n in layers for slot in (n.outputs, n.bias, *n.weights, *n.out)]
        work = prod((instances, rows, columns, sum(layer.outputs for layer in layers)))
        is_small, code = isinstance(work, int) and work <= WORTH_SHARING, Code(target.name, self)
        return Step(code, slots, (), is_small, claims=True, streams=layers[0].weights.start)

    def generate(self, v: Builder) -> None:
        thread = _Thread(v, self)
        if self.few_rows is not False:
            with v.when((thread.rows > 0) & (thread.rows <= self._few)):
                thread.share_few_rows()
        if self.few_rows is not True:
            with v.when(thread.rows > (self._few if self.few_rows is None else 0)):
                thread.share_many_rows()

    @property
    def _few(self) -> int:
        return most_streamed_rows(self.arithmetic.weights)

    @property
    def _band(self) -> int:
        return BAND_ROWS if self.source == PACKED else TALL_BAND_ROWS

    def _driver_bytes(self, target: Target) -> int:
        return thread_scratch_bytes(target, self.arithmetic, self._band)

    def _row_bytes(self, columns: Slot) -> Slot:
        if isinstance(columns, int):
            return row_stride(self.arithmetic, round_up(max(columns, 1), BLOCK))
        # Symbols have no bit operations, so this is a bound: a row's size is nearly linear.
        slope = ceil_div(row_stride(self.arithmetic, 1024), 1024)
        return columns * slope + row_stride(self.arithmetic, BLOCK) + 2 * CACHE_LINE


class _Thread:
    """One thread's part of the step."""

    def __init__(self, v: Builder, kernel: Linear) -> None:
        self.v, self.kernel, self.tile = v, kernel, kernel.arithmetic.tile(v.target)
        self.instances, self.rows, self.columns = (
            _HEAD.integer(v, name) for name in ("instances", "rows", "columns")
        )
        self.padded_columns = round_up(v.maximum(self.columns, 1), BLOCK)  # an empty sum is zeros
        self.operands = kernel.epilogue.operands_read
        self.x_slots = v.arguments + len(_HEAD.names)
        self.layer_slots = self.x_slots + _MATRIX * (1 + len(self.operands))
        scratch, each = _HEAD.pointer(v, "scratch", U8), _HEAD.integer(v, "thread_bytes")
        self.scratch, self.shared = scratch + v.thread * each, scratch + v.threads * each
        stripes = v.variable(v.index(0))
        with v.loop(_HEAD.integer(v, "layers")) as index:
            stripes.value += self._stripes_of(self.layer_slots + index * _LAYER)
        self.stripes = stripes.value

    def share_few_rows(self) -> None:
        """Each thread encodes all rows for itself, which is quicker than meeting at a barrier."""
        v, bits = self.v, self.kernel.arithmetic.weights.number.bits
        stripe_bytes = self.padded_columns * (self.tile.columns * bits // 8)
        self._share(self.rows, v.index(1), ceil_div(v.index(_SHORTEST_STREAM), stripe_bytes), True)

    def share_many_rows(self) -> None:
        """Given enough rows, each thread has its own, which then stay in its cache between steps.

        Otherwise threads take runs of stripes, and rows are cut finer only if stripes are too few.
        """
        v, height, tallest = self.v, self.tile.rows, _HEAD.integer(self.v, "band")
        if not (self.kernel.is_encoded or self.kernel.by_bands):
            first, stop = v.share(self.rows)
            self._encode(
                v.index(0), first, stop - first, self._encoded(self.shared).from_row(first)
            )
            v.barrier()
        wanted = ceil_div(v.threads, v.maximum(self.stripes * self.instances, 1))
        wanted = v.maximum(ceil_div(self.rows, tallest), wanted)
        owners = v.maximum(v.minimum(v.threads, self.rows // _OWN_ROWS), 1)
        wanted = ceil_div(wanted, owners) * owners
        band = v.minimum(ceil_div(self.rows, wanted * height) * height, tallest)
        self._share(band, ceil_div(self.rows, band), v.index(1), False)

    def _share(self, band: Value, bands: Value, shortest: Value, few: bool) -> None:
        v, kernel, held = self.v, self.kernel, self.v.variable(self.v.index(-1))
        pieces = self.instances * bands * self.stripes
        with v.claim(pieces, at_least=shortest, by_share=not few) as piece:
            number = piece // self.stripes
            instance, first_row = (
                (number, v.index(0)) if few else (number // bands, number % bands * band)
            )
            rows = v.minimum(band, self.rows - first_row)
            if kernel.is_encoded:
                encoded = self._encoded(v.pointer(self.x_slots.load(), U8))
                encoded = encoded.from_row(instance * self.rows + first_row)
            elif few or kernel.by_bands:
                encoded = self._encoded(self.scratch + kernel._driver_bytes(v.target))
                with v.when(held.value.differs(number)):
                    self._encode(instance, first_row, rows, encoded)
                held.value = number
            else:
                encoded = self._encoded(self.shared).from_row(first_row)
            layer, first = self._find(piece % self.stripes)
            weights = kernel.source.stripe(kernel.arithmetic, self._weights(layer, instance), first)
            put = self._epilogue(layer, instance, first_row, first, fetches=not few)
            matmul = Matmul(v, encoded, rows, weights, put, self.scratch)
            matmul.stream() if few else matmul.stage()

    def _stripes_of(self, layer: Pointer) -> Value:
        return ceil_div(layer.load(), self.tile.columns)

    def _find(self, stripe: Value) -> tuple[Pointer, Value]:
        """Stripes are numbered through all layers. Returns this one's layer and first output."""
        v = self.v
        offset, left = v.variable(v.index(0)), v.variable(stripe)
        with v.repeat(lambda: left.value >= self._stripes_of(self.layer_slots + offset.value)):
            left.value -= self._stripes_of(self.layer_slots + offset.value)
            offset.value += _LAYER
        return self.layer_slots + offset.value, left.value * self.tile.columns

    def _matrix(self, slots: Pointer, type: Type, instance: Value, rows: Value) -> StridedMatrix:
        address, *strides, spacing = ((slots + n).load() for n in range(_MATRIX))
        start = self.v.pointer(address, type) + instance * spacing
        return StridedMatrix(start, rows, self.columns, *strides)

    def _weights(self, layer: Pointer, instance: Value) -> StridedMatrix:
        return self._matrix(layer + 2, self.kernel.source.type, instance, layer.load())

    def _encoded(self, start: Pointer) -> EncodedRows:
        return EncodedRows(self.kernel.arithmetic, start, self.padded_columns)

    def _encode(self, instance: Value, first: Value, rows: Value, encoded: EncodedRows) -> None:
        x = self._matrix(self.x_slots, TYPE_OF[self.kernel.dtype], instance, first + rows)
        weights = self._weights(self.layer_slots, instance)
        self.kernel.source.encode(x.from_corner(first, 0), encoded, weights)

    def _epilogue(
        self, layer: Pointer, instance: Value, first_row: Value, first: Value, *, fetches: bool
    ) -> Put:
        v, kernel, width, outputs = self.v, self.kernel, self.tile.columns, layer.load()
        total, count, bias_address = kernel.arithmetic.total, outputs - first, (layer + 1).load()
        bias = v.variable(v.constant(0, total, width))
        with v.when(bias_address.differs(0)):
            start = v.pointer(bias_address, TYPE_OF[kernel.dtype]) + (instance * outputs + first)
            bias.value = start.load(width, count=count).to(total)

        # The band's first row in the output and in each operand, and the step to the next row.
        places = {Operand(0, kernel.epilogue.dtype, kernel.out_step): layer + (2 + _MATRIX)}
        places |= {x: self.x_slots + x.number * _MATRIX for x in self.operands}
        tops = []
        for operand, slots in places.items():
            address, down, across, spacing = ((slots + n).load() for n in range(_MATRIX))
            top = Row(operand, address, across).advanced(instance * spacing + first_row * down)
            tops.append((top, down))

        def put(row: Value, totals: Value) -> None:
            out, *rows = (top.advanced(row * down) for top, down in tops)
            known = {load(Totals(kernel.arithmetic.total_dtype)): totals + bias.value}
            values = evaluate(
                v,
                kernel.epilogue.before_storing,
                known,
                lambda x: rows[x.number - 1].read(first, width, count),
            )
            out.write(first, values, count)
            for top, down in tops:  # no processor foresees steps of a whole row
                if fetches and top.operand.step == 1:
                    fetch_ahead(top.advanced((row + _ROWS_AHEAD) * down).at(first), width, 0)

        return put


@dataclass(frozen=True)
class GeneratedLinear:
    """What the table of linear layers builds. An eager call binds it to a weight's layout.

    A plan takes its arithmetic, and makes a step with an epilogue of its own.
    """

    target: Target
    arithmetic: Arithmetic
    dtype: torch.dtype

    @property
    def kernel(self) -> Linear:
        """It serves any number of rows, so that a new shape compiles nothing."""
        return Linear(self.arithmetic, self.dtype, load(Totals()).to(self.dtype))

    def __call__(self, layout: Panels) -> LinearCall:
        x, weights, bias, out = map(Argument, range(4))
        outputs, columns = layout.rows, layout.columns
        layer = Layer(MatrixSlots(weights), outputs, MatrixSlots(out, outputs), bias)

        @cache
        def native(rows: int) -> NativeCall:
            step = self.kernel.step(self.target, MatrixSlots(x, columns), rows, columns, [layer])
            return NativeCall([step])

        def call(x: Tensor, buffer: Tensor, bias: Tensor | None, out: Tensor, rows: int) -> None:
            shift = 0 if bias is None else bias.data_ptr()
            native(rows)(x.data_ptr(), buffer.data_ptr(), shift, out.data_ptr())

        return call
