"""Scaled dot-product attention with grouped heads. Keys and values are read where they lie.

Many queries go through a block at a time, one in each lane, so that keys need no packing and the
softmax never sums across a vector. A few queries go one by one, with a key in each lane.
"""

from dataclasses import dataclass
from math import gcd
from operator import add

import torch

from bitlathe.formats.names import dtype_name
from bitlathe.jit import math
from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.scratch import ALIGNMENT
from bitlathe.jit.targets import Target
from bitlathe.jit.types import F32, I32, TYPE_OF
from bitlathe.jit.values import Index, Pointer, Value

TENSORS = ("query", "key", "value", "mask", "out")
# `group` heads share a key head. `mask` may be null; `mask_step` leads from key to key.
ARGUMENTS = Arguments(
    *("batch", "heads", "group", "queries", "keys", "causal", "scale_bits", "scratch", "mask_step"),
    *(f"{tensor}{part}" for tensor in TENSORS for part in ("", "_batch", "_head", "_row")),
)

FEW_QUERIES = 4
SPARE_KEYS = 32  # tiles run past the last key
_KEYS_AHEAD = 16
_HIDDEN = float("-inf")


def block_of(target: Target) -> int:
    """Queries that go together."""
    return 2 * target.vector_bits // F32.bits


@dataclass(frozen=True)
class Attention:
    dtype: torch.dtype
    mask_dtype: torch.dtype
    depth: int  # of queries and keys
    value_depth: int
    few_queries: bool | None  # None where only the call will tell

    def __str__(self) -> str:
        return f"heads of {self.depth} in {dtype_name(self.dtype)}"

    def generate(self, v: Builder) -> None:
        slots = {name: ARGUMENTS.integer(v, name) for name in ARGUMENTS.names}
        queries, heads = slots["queries"], slots["batch"] * slots["heads"]
        if self.few_queries is not False:
            with v.when(queries <= FEW_QUERIES), v.loop(*v.share(heads * queries)) as item:
                _Head(v, self, slots, item // queries).one_query(item % queries)
        if self.few_queries is not True:
            block = block_of(v.target)
            blocks = (queries + (block - 1)) // block
            with v.when(queries > FEW_QUERIES), v.claim(heads * blocks) as item:
                _Head(v, self, slots, item // blocks).many_queries(item % blocks * block)


class _Head:
    def __init__(self, v: Builder, kernel: Attention, slots: dict[str, Value], number: Value):
        self.v, self.kernel, self.slots = v, kernel, slots
        self.scale = slots["scale_bits"].to(I32).view(F32)
        sample, head = number // slots["heads"], number % slots["heads"]
        self.starts = {}
        for name in TENSORS:
            own = head // slots["group"] if name in ("key", "value") else head
            start = v.pointer(
                slots[name], TYPE_OF[kernel.mask_dtype if name == "mask" else kernel.dtype]
            )
            self.starts[name] = start + (
                sample * slots[f"{name}_batch"] + own * slots[f"{name}_head"]
            )
        block = block_of(v.target)
        own = v.thread * (slots["keys"] + (SPARE_KEYS + kernel.depth)) * block
        self.packed = v.pointer(slots["scratch"], F32) + own
        self.scores = self.packed + kernel.depth * block

    def row(self, name: str, row: Index) -> Pointer:
        return self.starts[name] + self.slots[f"{name}_row"] * row

    def visible(self, stop_query: Value) -> Value:
        """How many keys the queries before this one see."""
        v, keys = self.v, self.slots["keys"]
        return v.select(self.slots["causal"].differs(0), v.minimum(stop_query, keys), keys)

    def one_query(self, query: Value) -> None:
        v, depth, lanes = self.v, self.kernel.depth, self.v.lanes()
        keys, width = self.visible(query + 1), gcd(depth, lanes)
        parts = range(0, depth, width)
        own = [(self.row("query", query) + part).load(width).to(F32) for part in parts]
        peak, products = v.variable(v.constant(_HIDDEN, F32, lanes)), v.stack(F32, lanes * width)
        with v.loop(0, keys, lanes) as first:
            with v.loop(first, first + lanes) as key:
                self._prefetch(key)
                start, sums = self.row("key", v.minimum(key, keys - 1)), v.constant(0, F32, width)
                for part, factor in zip(parts, own, strict=True):
                    sums = v.multiply_add((start + part).load(width).to(F32), factor, sums)
                (products + (key - first) * width).store(sums)
            each = [(products + lane * width).load(width) for lane in range(lanes)]
            scores = v.variable(_sum_each(v, each) * self.scale)
            with v.when(self.slots["mask"].differs(0)):
                places = (v.minimum(first + lane, keys - 1) for lane in range(lanes))
                scores.value += v.join([self._mask(query, key) for key in places]).to(F32)
            inside = v.constant(list(range(lanes)), I32) < (keys - first).to(I32)
            kept = v.select(inside, scores.value, _HIDDEN)
            (self.scores + first).store(kept)
            peak.value = v.maximum(kept, peak.value)
        vectors = (keys + (lanes - 1)) // lanes
        total = self._exponentiate(vectors, lanes, v.reduce(peak.value, v.maximum))
        self.packed.store(_inverse(v.reduce(total, add)))
        self._weigh(query, v.index(0), 1, 1, keys)

    def many_queries(self, first: Value) -> None:
        v, block, last = self.v, block_of(self.v.target), self.slots["queries"] - 1
        keys = self.visible(v.minimum(first + block, last + 1))
        with v.loop(block) as lane:
            source = self.row("query", v.minimum(first + lane, last))
            width = gcd(self.kernel.depth, 8)
            with v.loop(0, self.kernel.depth, width) as column:
                place = self.packed + (column * block + lane)
                for n in range(width):
                    (place + n * block).store((source + column + n).load().to(F32))
        self._score(keys)

        with v.when(self.slots["mask"].differs(0)), v.loop(keys) as key:
            queries = (v.minimum(first + lane, last) for lane in range(block))
            place = self.scores + key * block
            place.store(place.load(block) + v.join([self._mask(q, key) for q in queries]).to(F32))
        with v.when(self.slots["causal"].differs(0)), v.loop(first, keys) as key:
            seen = v.constant(list(range(block)), I32) >= (key - first).to(I32)
            place = self.scores + key * block
            place.store(v.select(seen, place.load(block), _HIDDEN))
        peak = v.variable(v.constant(_HIDDEN, F32, block))
        with v.loop(keys) as key:
            peak.value = v.maximum((self.scores + key * block).load(block), peak.value)
        self.packed.store(_inverse(self._exponentiate(keys, block, peak.value)))
        with v.loop(0, v.minimum(last + 1 - first, block), 4) as lane:
            self._weigh(first + lane, lane, 4, block, keys)

    def _score(self, keys: Value) -> None:
        """`scores[key][query]`, from the transposed queries in `packed`."""
        v, block = self.v, block_of(self.v.target)
        height, unrolled = 6, gcd(self.kernel.depth, 4)
        with v.loop(0, keys, height) as first:
            rows = [self.row("key", v.minimum(first + n, keys - 1)) for n in range(height)]
            sums = [v.variable(v.constant(0, F32, block)) for _ in rows]
            with v.loop(0, self.kernel.depth, unrolled) as start:
                for column in (start + n for n in range(unrolled)):
                    queries = (self.packed + column * block).load(block)
                    for row, total in zip(rows, sums, strict=True):
                        factor = (row + column).load().to(F32)
                        total.value = v.multiply_add(factor, queries, total.value)
            for n, total in enumerate(sums):
                (self.scores + (first + n) * block).store(total.value * self.scale)

    def _exponentiate(self, vectors: Value, lanes: int, peak: Value) -> Value:
        """Turn scores into weights, and return their sums."""
        v = self.v
        shift, total = v.select(peak > _HIDDEN, peak, 0.0), v.variable(v.constant(0, F32, lanes))
        with v.loop(vectors) as index:
            place = self.scores + index * lanes
            exponents = place.load(lanes) - shift
            # Weights that small change nothing, and their subnormal products are slow.
            weights = math.exp(v.select(exponents < -60.0, _HIDDEN, exponents))
            place.store(weights)
            total.value += weights
        return total.value

    def _weigh(self, query: Value, lane: Value, height: int, pitch: int, keys: Value) -> None:
        """Write the outputs of `height` queries. `packed` has the inverses of their sums."""
        v, depth = self.v, self.kernel.value_depth
        width = gcd(depth, 8 * v.lanes() // height)
        with v.loop(0, depth, width) as column:
            sums = [v.variable(v.constant(0, F32, width)) for _ in range(height)]
            with v.loop(keys) as key:
                values = (self.row("value", key) + column).load(width).to(F32)
                weights = self.scores + (key * pitch + lane)
                for n, total in enumerate(sums):
                    total.value = v.multiply_add((weights + n).load(), values, total.value)
            for n, total in enumerate(sums):
                with v.when(query + n < self.slots["queries"]):
                    out = self.row("out", query + n) + column
                    out.store((total.value * (self.packed + lane + n).load()).to(out.type))

    def _mask(self, query: Value, key: Value) -> Value:
        return (self.row("mask", query) + key * self.slots["mask_step"]).load()

    def _prefetch(self, key: Value) -> None:
        """The weights have pushed the cache out of the processor since the last token."""
        line = ALIGNMENT // self.kernel.dtype.itemsize
        for column in range(0, self.kernel.depth, line):
            (self.row("key", key + _KEYS_AHEAD) + column).prefetch(level=2)
        for column in range(0, self.kernel.value_depth, line):
            (self.row("value", key) + column).prefetch(level=2)


def _inverse(total: Value) -> Value:
    """A query that sees no key gives zeros, as in torch."""
    return total.builder.select(total.equals(0.0), 0.0, 1.0 / total)


def _sum_each(v: Builder, vectors: list[Value]) -> Value:
    """One lane for the sum of each vector."""
    joined = v.join(vectors)
    while joined.lanes > len(vectors):
        even, odd = (joined.shuffle(range(start, joined.lanes, 2)) for start in (0, 1))
        joined = even + odd
    return joined
