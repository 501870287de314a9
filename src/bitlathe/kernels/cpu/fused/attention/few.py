"""Attention for a few queries, as when decoding.

Each thread reads its own stretch of the cache, once for all the heads that share it, and leaves a
*partial* for each chunk and query: the weighted values, the peak score and the sum of the weights.
A second pass joins them. Chunks depend on the number of keys alone, and so does the result.
"""

from math import gcd
from operator import add

from bitlathe.jit.builder import Builder
from bitlathe.jit.sizes import CACHE_LINE, ceil_div, round_up
from bitlathe.jit.types import F32, I32
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.fused.attention.heads import (
    ARGUMENTS,
    HIDDEN,
    Heads,
    Matrix,
    inverse,
    weights_of,
)

FEW_QUERIES = 4
CHUNK = 64  # keys, at most
KEYS_AT_ONCE = 2 * CHUNK  # an even number of chunks keeps two threads level
_MOST_TOGETHER = 8  # heads that take each key from one register
_SUMS = 12  # registers for weighted values


def partial_floats(value_depth: int) -> int:
    """Whole cache lines."""
    return round_up(value_depth + 2, CACHE_LINE // F32.size)


def attend(heads: Heads) -> None:
    together = max(n for n in range(1, _MOST_TOGETHER + 1) if heads.group % n == 0)
    v, chunks, teams = heads.v, _Chunks(heads, together), heads.count // together

    def place(item: Value) -> tuple[Value, Value, Value]:
        rest = item // heads.queries
        return rest % teams * together, item % heads.queries, rest // teams

    first, stop = v.share(chunks.count * teams * heads.queries)
    with v.loop(first, stop) as item:
        (head, query, chunk), (next_head, _, next_chunk) = place(item), place(item + 1)
        # The weights have pushed the cache out of the processor since the last token.
        keys, values = chunks.rows("key", next_head, next_chunk), chunks.rows("value", head, chunk)
        scores = chunks.scores(head, query, chunk, upcoming=values)
        chunks.weigh(head, query, chunk, scores, upcoming=keys)
    v.barrier()
    with v.loop(*v.share(heads.count * heads.queries)) as item:
        chunks.join(item // heads.queries, item % heads.queries)


class _Chunks:
    """Its methods prefetch `upcoming` rows one by one: processors drop most of a burst."""

    def __init__(self, heads: Heads, together: int) -> None:
        self.v, self.heads, self.together, lanes = heads.v, heads, together, heads.v.lanes()
        self.count = ceil_div(heads.keys, KEYS_AT_ONCE) * (KEYS_AT_ONCE // CHUNK)
        self.length = ceil_div(heads.keys, self.count * lanes) * lanes

    def rows(self, name: str, head: Value, chunk: Value) -> Matrix:
        return self.heads.matrix(name, head).from_(chunk * self.length)

    def scores(self, head: Value, query: Value, chunk: Value, upcoming: Matrix) -> Matrix:
        """A row for each head from this one on. Keys past the end are hidden."""
        v, heads, lanes, members = self.v, self.heads, self.v.lanes(), range(self.together)
        keys, length = self.rows("key", head, chunk), self._seen(query, chunk)
        queries, masks = (heads.across(name, head, query) for name in ("query", "mask"))
        scores, width = Matrix(v.stack(F32, self.together * CHUNK), CHUNK), gcd(heads.depth, lanes)
        factors = Matrix(v.stack(F32, self.together * heads.depth), heads.depth)
        products = Matrix(v.stack(F32, self.together * lanes * width), lanes * width)
        with v.loop(self.together) as n:
            factors.at(n).store(queries.at(n).load(heads.depth).to(F32) * heads.scale)
        with v.loop(0, length, lanes) as first:
            with v.loop(lanes) as lane:
                _prefetch(upcoming.at(first + lane), heads.value_depth)
                key = keys.at(v.minimum(first + lane, length - 1))
                sums = [v.constant(0, F32, width) for _ in members]
                for column in range(0, heads.depth, width):
                    part = (key + column).load(width).to(F32)
                    own = (factors.at(member, column).load(width) for member in members)
                    sums = [v.multiply_add(part, *pair) for pair in zip(own, sums, strict=True)]
                for member in members:
                    products.at(member, lane * width).store(sums[member])
            left = length - first
            inside = v.constant(list(range(lanes)), I32) < left.to(I32)
            with v.loop(self.together) as n:
                each = [products.at(n, index * width).load(width) for index in range(lanes)]
                row = v.variable(_sum_each(v, each))
                with v.when(heads.is_masked):
                    mask = masks.at(n, chunk * self.length + first)
                    row.value += mask.load(lanes, count=left).to(F32)
                scores.at(n, first).store(v.select(inside, row.value, HIDDEN))
        return scores

    def weigh(
        self, head: Value, query: Value, chunk: Value, scores: Matrix, upcoming: Matrix
    ) -> None:
        v, depth, members = self.v, self.heads.value_depth, range(self.together)
        values, length = self.rows("value", head, chunk), self._seen(query, chunk)
        partials = self._partials(head, query, chunk)
        with v.loop(self.together) as n:
            partials.at(n, depth).store(_exponentiate(v, scores.at(n), length))
        width = gcd(depth, v.lanes() << (_SUMS // self.together).bit_length() - 1)
        with v.loop(0, depth, width) as column:
            sums = [v.variable(v.constant(0, F32, width)) for _ in members]
            with v.loop(length) as key:
                _prefetch(upcoming.at(key, column), width)
                row = values.at(key, column).load(width).to(F32)
                for member, total in enumerate(sums):
                    total.value = v.multiply_add(scores.at(member, key).load(), row, total.value)
            for member, total in enumerate(sums):
                partials.at(member, column).store(total.value)

    def join(self, head: Value, query: Value) -> None:
        v, depth, out = self.v, self.heads.value_depth, self.heads.matrix("out", head).at(query)
        peak, width = v.variable(v.constant(HIDDEN, F32)), gcd(depth, 8 * v.lanes())
        with v.loop(self.count) as chunk:
            own = self._partials(head, query, chunk).at(0, depth).load()
            peak.value = v.maximum(own, peak.value)
        with v.loop(0, depth, width) as column:
            sums, total = (v.variable(v.constant(0, F32, lanes)) for lanes in (width, 1))
            with v.loop(self.count) as chunk:
                partial = self._partials(head, query, chunk).start
                share = weights_of((partial + depth).load(), peak.value)
                total.value += share * (partial + (depth + 1)).load()
                sums.value = v.multiply_add(share, (partial + column).load(width), sums.value)
            (out + column).store((sums.value * inverse(total.value)).to(out.type))

    def _seen(self, query: Value, chunk: Value) -> Value:
        """How many of the chunk's keys the query sees: maybe less than none."""
        return self.v.minimum(self.length, self.heads.visible(query + 1) - chunk * self.length)

    def _partials(self, head: Value, query: Value, chunk: Value) -> Matrix:
        """A row for each head from this one on."""
        floats = partial_floats(self.heads.value_depth)
        first = (chunk * self.heads.queries + query) * self.heads.count + head
        return Matrix(ARGUMENTS.pointer(self.v, "partials", F32), floats).from_(first)


def _exponentiate(v: Builder, scores: Pointer, length: Value) -> Value:
    """Turn scores into weights. Returns the peak score and the sum of the weights."""
    lanes = v.lanes()
    peaks, totals = (v.variable(v.constant(x, F32, lanes)) for x in (HIDDEN, 0))
    with v.loop(0, length, lanes) as first:
        peaks.value = v.maximum((scores + first).load(lanes), peaks.value)
    peak = v.reduce(peaks.value, v.maximum)
    with v.loop(0, length, lanes) as first:
        weights = weights_of((scores + first).load(lanes), peak)
        (scores + first).store(weights)
        totals.value += weights
    return v.join([peak, v.reduce(totals.value, add)])


def _prefetch(start: Pointer, elements: int) -> None:
    for column in range(0, elements, CACHE_LINE // start.type.size):
        (start + column).prefetch(level=2)


def _sum_each(v: Builder, vectors: list[Value]) -> Value:
    """One lane for the sum of each vector."""
    joined = v.join(vectors)
    while joined.lanes > len(vectors):
        even, odd = (joined.shuffle(range(start, joined.lanes, 2)) for start in (0, 1))
        joined = even + odd
    return joined
