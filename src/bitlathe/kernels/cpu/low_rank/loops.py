"""The loops of the two steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import add
from typing import NamedTuple

import torch

from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.shuffles import transposed
from bitlathe.jit.sizes import CACHE_LINE, ceil_div, round_up
from bitlathe.jit.types import F32, TYPE_OF, U8
from bitlathe.jit.values import Pointer, Value, Variable
from bitlathe.kernels.cpu.matmul import row_tiles
from bitlathe.kernels.cpu.strided_matrix import StridedMatrix
from bitlathe.kernels.steps import Slot

STRIPE = 256  # outputs whose factors are transposed at once
SIDE = 8  # of the squares in which that is done, at most
_ACROSS = 4  # registers of sums in each row of a tile
_ROWS_TO_SHARE = 8  # for each thread; with fewer, threads share out the factors instead


class Term(NamedTuple):
    """One adapter of one layer. Its factors are contiguous."""

    down: Slot  # `[rank, columns]`
    up: Slot  # `[outputs, rank]`
    rank: Slot
    scale: Slot  # the address of a float32
    place: Slot = 0  # of its first direction in a row of projections
    outputs: Slot = 0


def _active_terms(v: Builder, slots: Pointer, count: Value, factors: torch.dtype) -> Iterator[Term]:
    """Yields once, inside a loop over the terms whose scale is not zero."""
    with v.loop(count) as index:
        entry = slots + index * len(Term._fields)
        down, up, rank, address, *rest = ((entry + n).load() for n in range(len(Term._fields)))
        scale, type = v.pointer(address, F32).load(), TYPE_OF[factors]
        with v.when(scale.differs(0)):
            yield Term(v.pointer(down, type), v.pointer(up, type), rank, scale, *rest)


def _own_rows(v: Builder, rows: Value) -> tuple[Value, Value, Value]:
    """Whether threads share out the rows, and this thread's first row and number of rows."""
    by_rows, (first, stop) = rows >= v.threads * _ROWS_TO_SHARE, v.share(rows)
    return by_rows, v.select(by_rows, first, 0), v.select(by_rows, stop - first, rows)


def _tallest(v: Builder) -> int:
    """The rows of a tile, whose sums then take half of the registers or fewer."""
    return 4 if v.lanes() >= 16 else 2


def _prefetch(start: Pointer, elements: int) -> None:
    for offset in range(0, elements, CACHE_LINE // start.type.size):
        (start + offset).prefetch(level=2)


def _zeros(v: Builder, height: int) -> list[list[Variable]]:
    zero = v.constant(0, F32, v.lanes())
    return [[v.variable(zero) for _ in range(_ACROSS)] for _ in range(height)]


@dataclass(frozen=True)
class Project:
    """A tile is the dot products of a few rows with a few directions, summed along their lanes."""

    x: torch.dtype
    factors: torch.dtype

    arguments = Arguments("projections", "rows", "width", "x", "columns", "terms")  # then each term

    def generate(self, v: Builder) -> None:
        _, rows, width, _, columns, terms = (
            self.arguments.integer(v, name) for name in self.arguments.names
        )
        by_rows, first, count = _own_rows(v, rows)
        x = self.arguments.pointer(v, "x", TYPE_OF[self.x]) + first * columns
        out = self.arguments.pointer(v, "projections", F32) + first * width
        slots = v.arguments + len(self.arguments.names)
        for row, height in row_tiles(v, count, _tallest(v)):
            turn = v.variable(v.index(0))
            inputs = [x + (row + n) * columns for n in range(height)]
            for term in _active_terms(v, slots, terms, self.factors):
                with v.loop(0, term.rank, _ACROSS) as start:
                    with v.when(by_rows | turn.value.equals(v.thread)):
                        # Past the last direction, that one is computed again.
                        picks = [v.minimum(start + n, term.rank - 1) for n in range(_ACROSS)]
                        sums = _dots(v, inputs, [term.down + at * columns for at in picks], columns)
                        for n, line in enumerate(sums):
                            for pick, each in zip(picks, line, strict=True):
                                place = out + ((row + n) * width + term.place + pick)
                                place.store(v.reduce(each.value, add) * term.scale)
                    turn.value = v.select(turn.value + 1 < v.threads, turn.value + 1, 0)
        # The next step does too much between its loads to keep many cache misses in flight.
        with v.when(~by_rows):
            for term in _active_terms(v, slots, terms, self.factors):
                line = CACHE_LINE // term.up.type.size
                with v.loop(*v.share(term.outputs * term.rank), line) as at:
                    (term.up + at).prefetch(level=2)


def _dots(
    v: Builder, rows: Sequence[Pointer], directions: Sequence[Pointer], columns: Value
) -> list[list[Variable]]:
    lanes, sums = v.lanes(), _zeros(v, len(rows))

    def step(column: Value, count: Value | None) -> None:
        factors = [(each + column).load(lanes, count=count).to(F32) for each in directions]
        for row, line in zip(rows, sums, strict=True):
            inputs = (row + column).load(lanes, count=count).to(F32)
            (row + (column + len(rows) * columns)).prefetch(level=2)  # for the next tile
            for factor, total in zip(factors, line, strict=True):
                total.value = v.multiply_add(inputs, factor, total.value)

    whole = columns & -lanes
    with v.loop(0, whole, lanes) as column:
        step(column, None)
    with v.when(whole < columns):
        step(whole, columns - whole)
    return sums


@dataclass(frozen=True)
class Expand:
    """A stripe of the active terms' `up` is staged as `[direction][output]`, and all rows pass."""

    factors: torch.dtype
    out: torch.dtype
    accumulates: bool

    # Then for each layer its result, its outputs, its number of terms, and those.
    arguments = Arguments("projections", "rows", "width", "scratch", "thread_bytes", "layers")

    def generate(self, v: Builder) -> None:
        _, rows, width, _, thread_bytes, layers = (
            self.arguments.integer(v, name) for name in self.arguments.names
        )
        (by_rows, first_row, count), unit = _own_rows(v, rows), _ACROSS * v.lanes()
        projections = self.arguments.pointer(v, "projections", F32) + first_row * width
        stage = (self.arguments.pointer(v, "scratch", U8) + v.thread * thread_bytes).view(F32)
        cursor = v.variable(v.index(len(self.arguments.names)))
        with v.loop(layers):
            layer = v.arguments + cursor.value
            address, outputs, terms = ((layer + n).load() for n in range(3))
            cursor.value += 3 + terms * len(Term._fields)
            out = v.pointer(address, TYPE_OF[self.out]) + first_row * outputs
            low, high = (end * unit for end in v.share(ceil_div(outputs, unit)))
            stop = v.select(by_rows, outputs, v.minimum(high, outputs))
            with v.loop(v.select(by_rows, 0, low), stop, STRIPE) as first:
                length = v.minimum(stop - first, STRIPE)
                self._stage(v, stage, layer + 3, terms, first, length)
                for row, height in row_tiles(v, count, _tallest(v)):
                    inputs = [projections + (row + n) * width for n in range(height)]
                    with v.loop(0, length, unit) as at:
                        sums = self._sums(v, inputs, stage + at, layer + 3, terms)
                        for n, line in enumerate(sums):
                            place = out + ((row + n) * outputs + first + at)
                            _prefetch(place + height * outputs, unit)
                            self._store(place, v.join([x.value for x in line]), length - at)

    def _stage(
        self, v: Builder, stage: Pointer, slots: Pointer, terms: Value, first: Value, length: Value
    ) -> None:
        lanes, side, line = v.lanes(), min(v.lanes(), SIDE), v.variable(v.index(0))
        for term in _active_terms(v, slots, terms, self.factors):
            up = StridedMatrix(
                term.up + first * term.rank, length, term.rank, term.rank, v.index(1)
            )
            with (
                v.loop(0, round_up(length, _ACROSS * lanes), lanes) as output,
                v.loop(0, term.rank, side) as direction,
            ):
                rows = up.from_corner(output, direction).load(lanes, side)
                squares = [v.join(rows[n::side]).to(F32) for n in range(side)]
                for n, factors in enumerate(transposed(squares)):
                    (stage + ((line.value + direction + n) * STRIPE + output)).store(factors)
            line.value += term.rank

    def _sums(
        self, v: Builder, rows: Sequence[Pointer], stage: Pointer, slots: Pointer, terms: Value
    ) -> list[list[Variable]]:
        lanes, sums, offset = v.lanes(), _zeros(v, len(rows)), v.variable(v.index(0))
        for term in _active_terms(v, slots, terms, self.factors):
            with v.loop(term.place, term.place + term.rank) as direction:
                factors = (stage + offset.value).load(_ACROSS * lanes).split(lanes)
                offset.value += STRIPE
                for row, line in zip(rows, sums, strict=True):
                    projection = (row + direction).load()
                    for factor, total in zip(factors, line, strict=True):
                        total.value = v.multiply_add(projection, factor, total.value)
        return sums

    def _store(self, place: Pointer, values: Value, count: Value) -> None:
        if self.accumulates:
            values += place.load(values.lanes, count=count).to(F32)
        place.store(values.to(place.type), count=count)
