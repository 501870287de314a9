"""What the time loop asks of a matrix, whatever it is made of."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from bitlathe.jit.builder import Builder
from bitlathe.jit.sizes import ceil_div
from bitlathe.jit.targets import Target
from bitlathe.jit.types import F32, I64
from bitlathe.jit.values import Index, Pointer, Value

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
class Stripe:
    """One tile's width of a share's outputs. Stripes keep to the matrix's grid, not the gate's."""

    v: Builder
    request: Request
    width: int
    first: Value  # output
    slot: Value  # its number within the share
    totals: Pointer

    def finisher(self) -> Callable[[Value, Value], None]:
        """What stores a row's vector of products, with the bias."""
        v, request = self.v, self.request
        shift = v.variable(v.constant(0, F32, self.width))
        with v.when(request.bias.differs(0)):
            bias = v.pointer(request.bias, F32) + self.first
            shift.value = bias.load(self.width, count=request.outputs - self.first)
        return lambda row, sums: (self.totals + row * request.row_stride).store(sums + shift.value)


class Multiplier(ABC):
    """Generates the function that serves requests for one kind of matrix."""

    @abstractmethod
    def width(self, target: Target) -> int:
        """Of a stripe."""

    @abstractmethod
    def room(self, target: Target, rows: Size, columns: Size, kept_outputs: Size) -> Size:
        """The bytes of `Request.room`."""

    @abstractmethod
    def serve(self, v: Builder, request: Request) -> None: ...

    def generate(self, v: Builder) -> None:
        slots = range(len(Request._fields))
        self.serve(v, Request(*((v.arguments + slot).load() for slot in slots)))

    @contextmanager
    def sources(self, v: Builder, request: Request) -> Iterator[tuple[Value, Pointer]]:
        with v.loop(request.rows) as row:
            yield row, v.pointer((v.pointer(request.sources, I64) + row).load(), F32)

    @contextmanager
    def stripes(self, v: Builder, request: Request, may_turn: Value) -> Iterator[Stripe]:
        """Loop over the share, backward on every other turn where that is allowed.

        If the share outgrows a cache, the part that was read last is then the first one needed.
        """
        width, backward = self.width(v.target), may_turn & (request.turn & 1).equals(1)

        def ordered(position: Value, total: Value) -> Value:
            return v.select(backward, total - 1 - position, position)

        slots = request.pitch // width
        with v.loop(request.gates) as gate_position:
            gate = ordered(gate_position, request.gates)
            start = request.first + gate * request.gate_step
            lead = start & (width - 1)
            total = ceil_div(lead + request.units, width)
            with v.loop(total) as position:
                index = ordered(position, total)
                offset = index * width - lead
                totals = v.pointer(request.totals, F32) + (gate * request.pitch + offset)
                yield Stripe(v, request, width, start + offset, gate * slots + index, totals)
