"""Queries against stored keys and values, for any number of queries.

A piece of work has a *row* for each of its tokens and each query head that shares its key head.
Keys are taken a segment of 256 positions at a time. For each row, a segment leaves a *partial*:
the weighted sum of its values, its highest score, and the sum of its weights. Partials are folded
together from first to last, as in flash attention.

With many tokens, one thread folds a piece's partials as it goes. With few there are too few pieces
to go round, so the segments are shared out too, and folded after a barrier. The arithmetic is the
same both ways, and segments start at fixed positions. So a row's result depends only on its own
query and the keys that it sees: not on its batch, the thread count, or how a prompt was cut up.
"""

from dataclasses import dataclass
from functools import partial
from operator import add

import torch

from bitlathe.formats.pages import PAGE, QUERY_NORM, RUN, SEGMENT, STRIP, WEIGHT_NORM, HeadLayout
from bitlathe.jit.builder import Builder
from bitlathe.jit.math import exp, tanh
from bitlathe.jit.math.exponential import LOG2_E, quick_exp2
from bitlathe.jit.sizes import ceil_div, round_up
from bitlathe.jit.targets import Target
from bitlathe.jit.types import F32, TYPE_OF
from bitlathe.jit.values import Index, Pointer, Value
from bitlathe.kernels.cpu.attention import rows as strips
from bitlathe.kernels.cpu.attention.operands import Operands, Piece
from bitlathe.kernels.cpu.attention.tile import Products, Tiling
from bitlathe.kernels.cpu.fetching import fetch_ahead
from bitlathe.kernels.problems.attention import HIDING

_HIDDEN = float("-inf")
_NEGLIGIBLE = -30.0  # smaller weights change nothing, and their subnormal products are slow
_FEW_TOKENS = 32
_MOST_SHARED = 8192  # partials; a problem with more has enough pieces for every thread


@dataclass(frozen=True)
class Attend:
    layout: HeadLayout
    dtype: torch.dtype
    group: int
    mask_dtype: torch.dtype | None
    has_softcap: bool
    has_sinks: bool
    is_cached: bool

    @property
    def partial_floats(self) -> int:
        """The sums, and then a line for the highest score and the total weight."""
        return self.layout.value_columns + STRIP

    @property
    def shared_bytes(self) -> int:
        return _MOST_SHARED * self.partial_floats * F32.size

    def thread_floats(self, target: Target) -> dict[str, int]:
        """The parts of a thread's scratch memory, each in whole cache lines."""
        height = Tiling.of(target, self.layout).rows
        rows = round_up(RUN * self.group + height, STRIP)
        return {
            "queries": rows * self.layout.key_columns,
            "query_scales": rows,
            "folded": rows * self.partial_floats,
            "latest": rows * self.partial_floats,
            "key_scales": SEGMENT,
            "value_scales": SEGMENT,
            "scores": height * SEGMENT,
            "weights": height * SEGMENT,
            "weight_scales": round_up(height, STRIP),
            "totals": height * self.layout.value_columns,
        }

    def generate(self, v: Builder) -> None:
        operands, sizes = Operands(v, self.layout, self.is_cached), self.thread_floats(v.target)
        heads, pieces = operands.key_heads, operands.runs * operands.key_heads
        start, scratch = v.pointer(operands["scratch"], F32), dict[str, Pointer]()
        place, shared = (start + n * sum(sizes.values()) for n in (v.thread, v.threads))
        for name, size in sizes.items():
            scratch[name], place = place, place + size

        segments, rows = ceil_div(operands.longest(), SEGMENT), operands.tokens * self.group
        is_split = (segments > 1) & (operands.tokens <= _FEW_TOKENS)
        is_split &= segments * heads * rows <= _MOST_SHARED

        def partials(piece: Piece, segment: Value) -> Pointer:
            row = (segment * heads + piece.head) * rows + piece.first * self.group
            return shared + row * self.partial_floats

        parts = v.select(is_split, segments, 1)
        # Heads are innermost, since each lies right after the last in its pages.
        with v.claim(pieces * parts, by_share=not self.is_cached) as item:
            piece, part = (
                Piece(operands, item // heads // parts, item % heads),
                item // heads % parts,
            )
            work = _Rows(self, piece, scratch)
            first = v.select(is_split, v.maximum(part, work.first_segment), work.first_segment)
            stop = v.select(is_split, v.minimum(part + 1, work.stop_segment), work.stop_segment)
            with v.when(first < stop):
                work.load_queries()
            with v.loop(first, stop) as segment:
                own = v.either(segment.equals(first), scratch["folded"], scratch["latest"])
                work.attend(segment, v.either(is_split, partials(piece, segment), own))
                with v.when(segment > first):
                    work.fold(scratch["folded"], scratch["latest"])
            with v.when(~is_split):
                work.finish(scratch["folded"])
        with v.when(is_split):
            v.barrier()
            with v.loop(*v.share(pieces)) as item:
                piece = Piece(operands, item // heads, item % heads)
                work = _Rows(self, piece, scratch)
                with v.loop(work.first_segment + 1, work.stop_segment) as segment:
                    work.fold(partials(piece, work.first_segment), partials(piece, segment))
                work.finish(partials(piece, work.first_segment))


class _Rows:
    """The rows of one piece: each token's heads in turn."""

    def __init__(self, kernel: Attend, piece: Piece, scratch: dict[str, Pointer]) -> None:
        self.v, self.kernel, self.piece, self.scratch = piece.v, kernel, piece, scratch
        self.layout, self.operands = kernel.layout, piece.operands
        self.tiling, self.count = Tiling.of(self.v.target, self.layout), piece.count * kernel.group
        self.first_key, self.stop_key = self._seen(self.v.index(0), self.count - 1)
        self.first_segment = self.first_key // SEGMENT
        self.stop_segment = ceil_div(self.stop_key, SEGMENT)
        self.queries = scratch["queries"].view(self.tiling.product.activation)
        is_integer = self.layout.format.is_integer
        self.weights = scratch["weights" if is_integer else "scores"].view(self.queries.type)

    def load_queries(self) -> None:
        v, layout, columns = self.v, self.layout, self.layout.key_columns
        order = 2 if layout.format.is_integer else None

        def read(top: Value, row: Value) -> list[Value]:
            source = self._row("query", top + row)
            self.piece.fetch_next_head("query", source, layout.depth, self.kernel.group)
            fetch_ahead(self._row("out", top + row), layout.value_depth, 0)
            query = strips.load_strips(source, layout.depth, columns)
            return strips.rotated(v, query, layout.rotation)

        with v.loop(0, self.count, STRIP) as top:
            count, codes = v.minimum(self.count - top, STRIP), self.queries + top * columns
            scales = strips.encode(partial(read, top), count, codes, columns, order, QUERY_NORM)
            (self.scratch["query_scales"] + top).store(scales * self.operands.real("scale"))

    def attend(self, segment: Value, partials: Pointer) -> None:
        v, scratch, height, start = self.v, self.scratch, self.tiling.rows, segment * SEGMENT
        columns, pitch = self.layout.value_columns, self.kernel.partial_floats
        self._gather_scales(start)
        with v.loop(0, self.count, height) as top:
            rows = v.minimum(self.count - top, height)
            first, stop = self._within(start, *self._seen(top, top + rows - 1))
            products = Products(self.tiling, self.piece, start, first, stop, top.equals(0))
            queries, scales = self.queries + top * self.layout.key_columns, scratch["query_scales"]
            for own in self.tiling.heights(v, rows):
                products.score(own, queries, scales + top, scratch["key_scales"], scratch["scores"])
            with v.loop(rows) as row:
                self._adjust(top + row, self._scores(row), start, first & -STRIP, stop)
            self._softmax(rows, partials + (top * pitch + columns), first & -STRIP, stop)
            for own in self.tiling.heights(v, rows):
                products.weigh(own, self.weights, scratch["totals"])
            with v.loop(rows) as row:
                scale = (scratch["weight_scales"] + row).load()
                sums = strips.load_strips(scratch["totals"] + row * columns, columns, columns)
                scaled = [strip * scale for strip in sums]
                strips.store_strips(partials + (top + row) * pitch, scaled, columns)

    def fold(self, earlier: Pointer, later: Pointer) -> None:
        """Add each row's later partial to its earlier one. The one with the lower peak fades."""
        v, columns = self.v, self.layout.value_columns
        with v.loop(self.count) as row:
            both = [partials + row * self.kernel.partial_floats for partials in (earlier, later)]
            peaks, totals = (v.join([(x + (columns + n)).load() for x in both]) for n in (0, 1))
            peak = v.reduce(peaks, v.maximum)
            shares = self._weights_of(peaks, peak)
            with v.loop(0, columns, STRIP) as column:
                old, new = ((x + column).load(STRIP) for x in both)
                (both[0] + column).store(old * shares[0] + new * shares[1])
            (both[0] + columns).store(v.join([peak, v.reduce(totals * shares, add)]))

    def finish(self, partials: Pointer) -> None:
        v, columns = self.v, self.layout.value_columns
        with v.loop(self.count) as row:
            own = partials + row * self.kernel.partial_floats
            peak, total = ((own + (columns + n)).load() for n in (0, 1))
            if self.kernel.has_sinks:
                sinks = v.pointer(self.operands["sinks"], TYPE_OF[self.kernel.dtype])
                total += exp((sinks + self._head(row)).load().to(F32) - peak)
            # A query that sees no key gives zeros, as in torch.
            factor = v.select(total.equals(0.0), 0.0, 1.0 / total)
            result = [strip * factor for strip in strips.load_strips(own, columns, columns)]
            strips.store_strips(self._row("out", row), result, self.layout.value_depth)

    def _gather_scales(self, start: Value) -> None:
        """Side by side. A value that is not yet written may hold anything, so its scale is zero."""
        v, (first, stop) = self.v, self._within(start, self.first_key, self.stop_key)
        with v.loop(first & -PAGE, round_up(stop, PAGE), STRIP) as key:
            page, row = self.piece.page(start + key), key & (PAGE - 1)
            for name, scales in (("key", page.key_scales), ("value", page.value_scales)):
                known = v.select(
                    strips.is_inside(key, first, stop), (scales + row).load(STRIP), 0.0
                )
                (self.scratch[f"{name}_scales"] + key).store(known)

    def _adjust(self, row: Value, scores: Pointer, start: Value, left: Value, right: Value) -> None:
        """Cap and mask a row's scores, and hide the keys that only the tile's other rows see."""
        v, kernel = self.v, self.kernel
        if kernel.has_softcap:
            cap = self.operands.real("softcap")
            with v.loop(left, right, STRIP) as key:
                (scores + key).store(tanh((scores + key).load(STRIP) / cap) * cap)
        if kernel.mask_dtype is not None:
            mask = self._row("mask", row, kernel.mask_dtype) + start
            with v.loop(left, right, STRIP) as key:
                added = (mask + key).load(STRIP, count=right - key).to(F32)
                total = (scores + key).load(STRIP) + added
                (scores + key).store(v.select(added <= HIDING, added, total))
        first, stop = self._within(start, *self._seen(row, row))
        for edge in ((left, first), (stop & -STRIP, round_up(right, STRIP))):
            with v.loop(*edge, STRIP) as key:
                seen = v.select(
                    strips.is_inside(key, first, stop), (scores + key).load(STRIP), _HIDDEN
                )
                (scores + key).store(seen)

    def _softmax(self, rows: Value, summaries: Pointer, left: Value, right: Value) -> None:
        """Leave the tile's weights, times the values' scales, and each row's peak and total.

        Each pass ends in sums across lanes, which are taken for all rows at once.
        """
        v, is_integer = self.v, self.layout.format.is_integer
        most = 1 << (self.tiling.rows - 1).bit_length()
        peaks, totals, squares = (v.stack(F32, most * STRIP) for _ in range(3))
        with v.loop(rows) as row:
            scores, peak = self._scores(row), v.variable(v.constant(_HIDDEN, F32, STRIP))
            with v.loop(left, right, STRIP) as key:
                peak.value = v.maximum((scores + key).load(STRIP), peak.value)
            (peaks + row * STRIP).store(peak.value)
        peaks.store(strips.across_lanes(peaks, rows, most, v.maximum))
        with v.loop(rows) as row:
            scores, highest = self._scores(row), (peaks + row).load()
            total, square = (v.variable(v.constant(0, F32, STRIP)) for _ in range(2))
            with v.loop(left, right, STRIP) as key:
                weights = self._weights_of((scores + key).load(STRIP), highest)
                total.value += weights
                weights *= (self.scratch["value_scales"] + key).load(STRIP)
                square.value = v.multiply_add(weights, weights, square.value)
                (scores + key).store(weights)
            (totals + row * STRIP).store(total.value)
            (squares + row * STRIP).store(square.value)
        totals.store(strips.across_lanes(totals, rows, most, add))
        scales = strips.scale_for(strips.across_lanes(squares, rows, most, add), WEIGHT_NORM)
        self.scratch["weight_scales"].store(scales if is_integer else v.constant(1, F32, most))
        (factors := v.stack(F32, most)).store(1.0 / scales)
        with v.loop(rows) as row:
            summary = v.join([(each + row).load() for each in (peaks, totals)])
            (summaries + row * self.kernel.partial_floats).store(summary)
            if is_integer:
                scores, codes = self._scores(row), self.weights + row * SEGMENT
                with v.loop(left, right, STRIP) as key:
                    scaled = (scores + key).load(STRIP) * (factors + row).load()
                    (codes + key).store(strips.rounded(scaled, codes.type))

    def _weights_of(self, scores: Value, peak: Value) -> Value:
        """`e**(scores - peak)`, which is zero where the scores are hidden."""
        v, precision = self.v, 18 if self.layout.format.is_integer else 23
        exponents = scores - v.select(peak > _HIDDEN, peak, 0.0)
        return v.select(exponents < _NEGLIGIBLE, 0.0, quick_exp2(exponents, precision, LOG2_E))

    def _scores(self, row: Value) -> Pointer:
        return self.scratch["scores"] + row * SEGMENT

    def _seen(self, top: Value, bottom: Value) -> tuple[Value, Value]:
        """The first position that row `top` sees, and the end of those that `bottom` does."""
        v, operands, piece, group = self.v, self.operands, self.piece, self.kernel.group
        first = v.maximum(piece.position + top // group + 1 - operands["window"], 0)
        stop = v.minimum(piece.position + bottom // group + 1, piece.keys)
        return first, v.select(operands["causal"].differs(0), stop, piece.keys)

    def _within(self, start: Value, *positions: Value) -> list[Value]:
        """Counted from the segment's start, and kept inside it."""
        return [self.v.minimum(self.v.maximum(x - start, 0), SEGMENT) for x in positions]

    def _head(self, row: Value) -> Index:
        return self.piece.head * self.kernel.group + row % self.kernel.group

    def _row(self, name: str, row: Value, dtype: torch.dtype | None = None) -> Pointer:
        type = TYPE_OF[dtype or self.kernel.dtype]
        return self.piece.row(name, type, row // self.kernel.group, self._head(row))
