"""Attention for many queries.

A *block* of queries lies with one in each lane, so that the softmax never sums across a vector, and
scoring keys and weighing values are the same product. A chunk of keys and values is copied once for
a few blocks: where they lie, their rows are far apart and would evict one another.
"""

from collections.abc import Callable
from dataclasses import dataclass

from bitlathe.jit.builder import Builder
from bitlathe.jit.shuffles import transposed
from bitlathe.jit.sizes import ceil_div, round_up
from bitlathe.jit.types import F32, I32
from bitlathe.jit.values import Index, Pointer, Value
from bitlathe.kernels.cpu.fused.attention.heads import (
    ARGUMENTS,
    HIDDEN,
    Heads,
    Matrix,
    inverse,
    weights_of,
)

_HEIGHT = 6  # rows of a tile, each a block wide
_CHUNK = 48  # keys: whole tiles, and whole vectors
_SPAN = 64  # queries that share a copied chunk


@dataclass(frozen=True)
class Scratch:
    """One thread's. Each block of a span has a state; the rest serves them in turn."""

    lanes: int
    depth: int
    value_depth: int

    @property
    def block(self) -> int:
        return 2 * self.lanes

    @property
    def pitch(self) -> int:
        """Floats for a row of a head."""
        return round_up(max(self.depth, self.value_depth), self.lanes)

    @property
    def state_floats(self) -> int:
        """A block's queries, its weighted values, its peak scores and the sums of its weights."""
        return (2 * self.pitch + 2) * self.block

    @property
    def sizes(self) -> dict[str, int]:
        return {
            "keys": _CHUNK * self.pitch,
            "values": _CHUNK * self.pitch,
            "scores": _CHUNK * self.block,
            "staging": max(_CHUNK, self.pitch) * self.block,
            "states": _SPAN // self.block * self.state_floats,
        }

    @property
    def floats(self) -> int:
        return sum(self.sizes.values())


def attend(heads: Heads) -> None:
    spans = ceil_div(heads.queries, _SPAN)
    with heads.v.claim(heads.count * spans) as item:
        _Span(heads, item // spans, item % spans * _SPAN).attend()


class _State:
    def __init__(self, start: Pointer, scratch: Scratch) -> None:
        rows, pitch = Matrix(start, scratch.block), scratch.pitch
        self.queries, self.sums = rows, rows.from_(pitch)
        self.peak, self.total = rows.at(2 * pitch), rows.at(2 * pitch + 1)


class _Span:
    def __init__(self, heads: Heads, head: Value, first: Value) -> None:
        self.v = v = heads.v
        self.heads, self.head = heads, head
        self.first, self.stop = first, v.minimum(first + _SPAN, heads.queries)
        self.scratch = scratch = Scratch(v.lanes(), heads.depth, heads.value_depth)
        self.block, self.places = scratch.block, dict[str, Pointer]()
        place = ARGUMENTS.pointer(v, "scratch", F32) + v.thread * scratch.floats
        for name, size in scratch.sizes.items():
            self.places[name], place = place, place + size
        self.keys, self.values = (Matrix(self.places[x], scratch.pitch) for x in ("keys", "values"))
        self.scores = Matrix(self.places["scores"], self.block)

    def attend(self) -> None:
        v, heads, block = self.v, self.heads, self.block
        with v.loop(self.first, self.stop, block) as query:
            self._start(query)
        keys, values = (heads.matrix(name, self.head) for name in ("key", "value"))
        mask, seen = heads.matrix("mask", self.head), heads.visible(self.stop)
        with v.loop(0, seen, _CHUNK) as key:
            count = v.minimum(seen - key, _CHUNK)
            whole_tiles = ceil_div(count, _HEIGHT) * _HEIGHT
            _copy(v, keys.from_(key), self.keys, count, heads.depth, filled=whole_tiles)
            _copy(v, values.from_(key), self.values, count, heads.value_depth)
            with v.loop(self.first, self.stop, block) as query:
                own = v.minimum(heads.visible(query + block) - key, count)
                with v.when(own > 0):
                    self._score(query, own)
                    self._hide(query, key, own, mask)
                    self._weigh(query, own)
        with v.loop(self.first, self.stop, block) as query:
            self._finish(query)

    def _state(self, query: Value) -> _State:
        offset = (query - self.first) // self.block * self.scratch.state_floats
        return _State(self.places["states"] + offset, self.scratch)

    def _rows(self, query: Value) -> Value:
        return self.v.minimum(self.stop - query, self.block)

    def _start(self, query: Value) -> None:
        v, heads, state, block = self.v, self.heads, self._state(query), self.block
        staging = Matrix(self.places["staging"], self.scratch.pitch)
        source = heads.matrix("query", self.head).from_(query)
        _copy(v, source, staging, self._rows(query), heads.depth, filled=block)
        _transpose(v, staging, state.queries, block, heads.depth, lambda x, _: x * heads.scale)
        with v.loop(self.scratch.pitch) as column:
            state.sums.at(column).store(v.constant(0, F32, block))
        state.peak.store(v.constant(HIDDEN, F32, block))
        state.total.store(v.constant(0, F32, block))

    def _score(self, query: Value, keys: Value) -> None:
        v, queries = self.v, self._state(query).queries
        with v.loop(0, keys, _HEIGHT) as top:
            tile, zeros = self.keys.from_(top), [v.constant(0, F32, self.block)] * _HEIGHT
            for row, scores in enumerate(_product(v, zeros, tile.at, queries, self.heads.depth)):
                self.scores.at(top + row).store(scores)

    def _hide(self, query: Value, key: Value, keys: Value, mask: Matrix) -> None:
        v, heads, block, lanes = self.v, self.heads, self.block, self.v.lanes()
        with v.when(heads.is_masked):
            staging = Matrix(self.places["staging"], _CHUNK)
            _copy(v, mask.from_(query, key), staging, self._rows(query), keys, filled=block)
            _transpose(v, staging, self.scores, block, keys, lambda x, at: x + at.load(lanes))
        with v.when(heads.is_causal), v.loop(v.maximum(query - key, 0), keys) as row:
            seen = v.constant(list(range(block)), I32) >= (key + row - query).to(I32)
            self.scores.at(row).store(v.select(seen, self.scores.at(row).load(block), HIDDEN))

    def _weigh(self, query: Value, keys: Value) -> None:
        """Turn the scores into weights, and add to the sums, which fade if the peak has risen."""
        v, state, block, depth = self.v, self._state(query), self.block, self.heads.value_depth
        peak = v.variable(state.peak.load(block))
        with v.loop(keys) as row:
            peak.value = v.maximum(self.scores.at(row).load(block), peak.value)
        fading = weights_of(state.peak.load(block), peak.value)
        total = v.variable(state.total.load(block) * fading)
        with v.loop(keys) as row:
            weights = weights_of(self.scores.at(row).load(block), peak.value)
            self.scores.at(row).store(weights)
            total.value += weights
        state.peak.store(peak.value)
        state.total.store(total.value)

        def add(left: Index, height: int) -> None:
            tile, places = (
                self.values.from_(0, left),
                [state.sums.at(left + n) for n in range(height)],
            )
            sums = [place.load(block) * fading for place in places]
            sums = _product(v, sums, lambda column, row: tile.at(row, column), self.scores, keys)
            for place, column_sums in zip(places, sums, strict=True):
                place.store(column_sums)

        # A last tile of under four rows could not keep the multipliers busy; two of four can.
        rest = depth % _HEIGHT
        last = [4, 2 + rest] if 0 < rest < 4 and depth > _HEIGHT else [rest] * bool(rest)
        with v.loop(0, depth - sum(last), _HEIGHT) as left:
            add(left, _HEIGHT)
        for index, height in enumerate(last):
            add(depth - sum(last[index:]), height)

    def _finish(self, query: Value) -> None:
        v, state, block, depth = self.v, self._state(query), self.block, self.heads.value_depth
        factor = inverse(state.total.load(block))
        with v.loop(depth) as column:
            state.sums.at(column).store(state.sums.at(column).load(block) * factor)
        staging = Matrix(self.places["staging"], self.scratch.pitch)
        _transpose(v, state.sums, staging, depth, block, lambda x, _: x)
        out = self.heads.matrix("out", self.head).from_(query)
        _copy(v, staging, out, self._rows(query), depth)


def _product(
    v: Builder,
    start: list[Value],
    factor: Callable[[int, Value], Pointer],
    rows: Matrix,
    depth: Index,
) -> list[Value]:
    """For each n, `start[n]` plus the sum over k of `factor(n, k)` times row k."""
    sums = [v.variable(value) for value in start]
    with v.loop(depth) as k:
        row = rows.at(k).load(start[0].lanes)
        for n, total in enumerate(sums):
            total.value = v.multiply_add(factor(n, k).load(), row, total.value)
    return [total.value for total in sums]


def _copy(
    v: Builder,
    source: Matrix,
    to: Matrix,
    rows: Value,
    columns: Index,
    filled: Value | int | None = None,
) -> None:
    """It converts. Up to `filled`, it repeats the last row."""
    lanes = v.lanes()
    with v.loop(rows if filled is None else filled) as row:
        start, place = source.at(v.minimum(row, rows - 1)), to.at(row)
        if isinstance(columns, int) and columns % lanes == 0:
            place.store(start.load(columns).to(place.type))
        else:
            with v.loop(0, columns, lanes) as column:
                values = (start + column).load(lanes, count=columns - column)
                (place + column).store(values.to(place.type), count=columns - column)


def _transpose(
    v: Builder,
    source: Matrix,
    to: Matrix,
    rows: Index,
    columns: Index,
    finish: Callable[[Value, Pointer], Value],
) -> None:
    """In whole squares. `finish` is given each vector and the place where it will go."""
    lanes = v.lanes()
    with v.loop(0, rows, lanes) as top, v.loop(0, columns, lanes) as left:
        square, target = source.from_(top, left), to.from_(left, top)
        for row, values in enumerate(transposed([square.at(n).load(lanes) for n in range(lanes)])):
            target.at(row).store(finish(values, target.at(row)))
