"""What the time loop asks of a matrix, whatever it is made of."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from bitlathe.formats.panels import BLOCK
from bitlathe.jit.builder import Builder
from bitlathe.jit.sizes import ceil_div, round_up
from bitlathe.jit.targets import Target
from bitlathe.jit.types import F32, I64, U8
from bitlathe.jit.values import Index, Value
from bitlathe.kernels.cpu.activations import EncodedRows, row_stride
from bitlathe.kernels.cpu.matmul import FEW_ROWS, Matmul, Put, thread_scratch_bytes
from bitlathe.kernels.cpu.operands import Stage, Staged
from bitlathe.kernels.cpu.products import Arithmetic
from bitlathe.kernels.cpu.recurrent.encoders import ENCODERS
from bitlathe.kernels.cpu.sources import PACKED, Source, StridedStripe
from bitlathe.kernels.cpu.strided_matrix import StridedMatrix

Size = Any  # an int while planning, and a Value in generated code: the arithmetic is the same


class Request(NamedTuple):
    """Multiply some rows by one thread's share of a matrix `[outputs, columns]`.

    The share is `units` outputs of each gate. It is written to `totals[row][gate][pitch]`, which
    must have a stripe's room before it, and as much to spare in every pitch.
    """

    weights: Value
    bias: Value  # may be null
    grid: Value
    outputs: Value
    columns: Value
    output_stride: Value  # of a float matrix, as is the next
    column_stride: Value
    sources: Value  # the address of each row
    rows: Value
    first: Value  # the share's first output
    units: Value
    gates: Value
    gate_step: Value  # outputs from one gate to the next
    totals: Value
    row_stride: Value
    pitch: Value
    room: Value  # memory of this thread's own, which it keeps from one request to the next
    keep: Value  # 1 if the same share will be asked for again
    turn: Value  # how often it has been asked for


def send(v: Builder, function: Value, **fields: Index) -> None:
    block = v.stack(I64, len(Request._fields))
    for slot, name in enumerate(Request._fields):
        (block + slot).store(v.index(fields[name]))
    v.run_alone(function, block)


@dataclass(frozen=True)
class Multiplier:
    """The function that serves requests for one kind of matrix, on the matmul driver.

    A thread rearranges its share of a float matrix the first time that it meets it in a call, so
    nothing outlives the call and an optimizer's step can never leave a stale copy.
    """

    arithmetic: Arithmetic
    source: Source
    inputs: str | None = None  # as in `QuantizedProduct`

    def width(self, target: Target) -> int:
        """Of a stripe."""
        return self.arithmetic.tile(target).columns

    def room(self, target: Target, rows: Size, columns: Size, kept_outputs: Size) -> Size:
        """The bytes of `Request.room`: the driver's scratch, the rows, and any kept stripes."""
        padded = round_up(columns, BLOCK)
        size = rows * row_stride(self.arithmetic, padded)
        if self.source != PACKED:
            size += (kept_outputs + self.width(target)) * padded * F32.size
        return size + thread_scratch_bytes(target, self.arithmetic)

    def generate(self, v: Builder) -> None:
        request = Request(*((v.arguments + slot).load() for slot in range(len(Request._fields))))
        arithmetic = self.arithmetic
        room = v.pointer(request.room, U8)
        few = request.rows <= FEW_ROWS
        sides = request.outputs, request.columns, request.output_stride, request.column_stride
        weights = StridedMatrix(v.pointer(request.weights, self.source.type), *sides)
        padded, width = round_up(request.columns, BLOCK), self.width(v.target)
        stripe_bytes, past_kept = padded * (width * F32.size), v.index(0)
        if self.source != PACKED:
            past_kept = (request.keep * request.gates * (request.pitch // width) + 1) * stripe_bytes
        kept = room + thread_scratch_bytes(v.target, arithmetic)
        encoded = EncodedRows(arithmetic, kept + past_kept, padded)
        self._encode(request, encoded, weights)

        may_turn = few if self.source == PACKED else request.keep.equals(1)
        with _stripes(v, request, width, may_turn) as (first, slot, put):
            stripe = self.source.stripe(arithmetic, weights, first)
            matmul = Matmul(v, encoded, request.rows, stripe, put, room)
            if isinstance(stripe, StridedStripe):
                own = kept + request.keep * slot * stripe_bytes
                staged = Staged(Stage(arithmetic, width), own, v.index(0))
                with (
                    v.when((request.keep * request.turn).equals(0)),
                    v.loop(0, padded, BLOCK) as at,
                ):
                    stripe.stream_into(staged, at)
                matmul.pass_over(staged, matmul.tile.rows)
            else:
                with v.when(few):
                    matmul.stream(reads_ahead=False)  # the share was read at the last step
                with v.when(~few):
                    matmul.stage()

    def _encode(self, request: Request, encoded: EncodedRows, weights: StridedMatrix) -> None:
        v, columns = request.rows.builder, request.columns
        with v.loop(request.rows) as row:
            start = v.pointer((v.pointer(request.sources, I64) + row).load(), F32)
            own, one = encoded.from_row(row), v.index(1)
            if self.inputs:
                ENCODERS[self.inputs](start, columns, v.pointer(request.grid, F32), own)
            else:
                self.source.encode(StridedMatrix(start, one, columns, columns, one), own, weights)


@contextmanager
def _stripes(
    v: Builder, request: Request, width: int, may_turn: Value
) -> Iterator[tuple[Value, Value, Put]]:
    """Loop over the share's stripes: each one's first output, its number, and what stores it.

    Stripes keep to the matrix's grid, not the gate's. Where that is allowed the loop runs backward
    on every other turn: if the share outgrows a cache, what was read last is then needed first.
    """
    backward = may_turn & (request.turn & 1).equals(1)

    def ordered(position: Value, total: Value) -> Value:
        return v.select(backward, total - 1 - position, position)

    with v.loop(request.gates) as gate_position:
        gate = ordered(gate_position, request.gates)
        start = request.first + gate * request.gate_step
        lead = start & (width - 1)
        total = ceil_div(lead + request.units, width)
        with v.loop(total) as position:
            index = ordered(position, total)
            offset = index * width - lead
            first, bias = start + offset, v.variable(v.constant(0, F32, width))
            totals = v.pointer(request.totals, F32) + (gate * request.pitch + offset)
            with v.when(request.bias.differs(0)):
                own = v.pointer(request.bias, F32) + first
                bias.value = own.load(width, count=request.outputs - first)

            def put(row: Value, sums: Value) -> None:
                (totals + row * request.row_stride).store(sums + bias.value)

            yield first, gate * (request.pitch // width) + index, put
