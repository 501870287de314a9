"""Linear layers that share their encoded rows, as one step with an epilogue."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.sizes import ceil_div
from bitlathe.jit.types import F32, TYPE_OF, U8
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.activations import EncodedRows
from bitlathe.kernels.cpu.decode import PackedMatrix
from bitlathe.kernels.cpu.fused.evaluate import Row, evaluate
from bitlathe.kernels.cpu.matmul import (
    BAND_ROWS,
    FEW_ROWS,
    Matmul,
    thread_scratch_bytes,
    tile_for,
)
from bitlathe.kernels.cpu.products import Arithmetic
from bitlathe.kernels.expressions import Expression, Operand, Totals, load

# Then each operand of the epilogue has its address and its row stride, then each layer a `LAYER`.
ARGUMENTS = Arguments("encoded", "rows", "columns", "stripes", "scratch")
# Stripes are numbered through all layers. `bias` may be null.
LAYER = ("first_stripe", "stop_stripe", "weight", "bias", "outputs", "out", "out_stride")

_SHORTEST_STREAM = 32 << 10  # bytes of weights that a thread claims at once
_ROWS_AHEAD = 8  # of the epilogue, whose lines are fetched while two more tiles are multiplied


def operands_of(epilogue: Expression) -> list[Operand]:
    operands = (source for source in epilogue.sources if isinstance(source, Operand))
    return sorted(operands, key=lambda operand: operand.number)


def finish(
    epilogue: Expression, totals: Value, rows: list[Row], first: Value, count: Value
) -> Value:
    """The epilogue at columns from `first` on. Operands are numbered from 1."""
    return evaluate(
        totals.builder,
        epilogue,
        {load(Totals()): totals},
        lambda operand: rows[operand.number - 1].read(first, totals.lanes, count),
    )


@dataclass(frozen=True)
class FusedProduct:
    arithmetic: Arithmetic
    dtype: torch.dtype  # of the bias
    epilogue: Expression
    few_rows: bool | None  # None where only the call will tell

    def generate(self, v: Builder) -> None:
        rows = ARGUMENTS.integer(v, "rows")
        for few, share in ((True, self._stream), (False, self._stage)):
            if self.few_rows in (few, None):
                with v.when(rows <= FEW_ROWS if few else rows > FEW_ROWS):
                    share(v, rows, ARGUMENTS.integer(v, "stripes"))

    def _stream(self, v: Builder, rows: Value, stripes: Value) -> None:
        shortest = ceil_div(
            v.index(_SHORTEST_STREAM), self._matmul(v, v.index(0))[0].weights.panel_bytes
        )
        with v.when(rows > 0), v.claim(stripes, at_least=shortest) as number:
            matmul, stripe = self._matmul(v, number)
            matmul.stream_stripe(stripe)

    def _stage(self, v: Builder, rows: Value, stripes: Value) -> None:
        height = tile_for(v.target, self.arithmetic).rows
        bands = v.maximum(ceil_div(rows, BAND_ROWS), ceil_div(v.threads, stripes))
        band = v.minimum(ceil_div(rows, bands * height) * height, BAND_ROWS)
        with v.claim(ceil_div(rows, band) * stripes) as piece:
            matmul, stripe = self._matmul(v, piece % stripes)
            first_row = piece // stripes * band
            matmul.stage_stripe(stripe, first_row, v.minimum(band, rows - first_row))

    def _matmul(self, v: Builder, stripe: Value) -> tuple[Matmul, Value]:
        """The layer that has this stripe, and the stripe's number within it."""
        table, operands = v.arguments + len(ARGUMENTS.names), operands_of(self.epilogue)
        index = v.variable(v.index(0))

        def slot(name: str) -> Pointer:
            return table + index.value * len(LAYER) + (2 * len(operands) + LAYER.index(name))

        with v.repeat(lambda: slot("stop_stripe").load() <= stripe):
            index.value += 1
        layer = {name: slot(name).load() for name in LAYER}
        arithmetic, one = self.arithmetic, v.index(1)
        # The first row and the row stride of the output, and then of each operand.
        matrices = [
            (Row(Operand(0, self.epilogue.dtype, 1), layer["out"], one), layer["out_stride"])
        ]
        for n, operand in enumerate(operands):
            address, stride = ((table + (2 * n + offset)).load() for offset in (0, 1))
            matrices.append((Row(operand, address, one), stride))
        width, outputs = tile_for(v.target, arithmetic).columns, layer["outputs"]

        def epilogue(first: Value) -> Callable[[Value, Value], None]:
            bias, count = v.variable(v.constant(0, F32, width)), outputs - first
            with v.when(layer["bias"].differs(0)):
                start = v.pointer(layer["bias"], TYPE_OF[self.dtype]) + first
                bias.value = start.load(width, count=count).to(F32)

            def write(row: Value, totals: Value) -> None:
                out, *rows = (top.advanced(row * stride) for top, stride in matrices)
                values = finish(self.epilogue, totals + bias.value, rows, first, count)
                out.write(first, values, count)
                if not self.few_rows:  # no processor foresees steps of a whole row
                    for top, stride in matrices:
                        top.advanced((row + _ROWS_AHEAD) * stride).prefetch(first, width)

            return write

        rows, columns = ARGUMENTS.integer(v, "rows"), ARGUMENTS.integer(v, "columns")
        weights = PackedMatrix(arithmetic.weights, v.pointer(layer["weight"], U8), outputs, columns)
        encoded = EncodedRows(
            arithmetic, ARGUMENTS.pointer(v, "encoded", U8), weights.padded_columns
        )
        own = v.thread * thread_scratch_bytes(v.target, arithmetic)
        scratch = ARGUMENTS.pointer(v, "scratch", U8) + own
        return Matmul(v, encoded, rows, weights, epilogue, scratch), stripe - layer["first_stripe"]
