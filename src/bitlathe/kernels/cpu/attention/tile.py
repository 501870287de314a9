"""Attention's two products, queries by keys and weights by values, on the target's register tile.

Both broadcast one cell of a few rows against vectors that are loaded straight from a page.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import gcd

from bitlathe.formats.pages import PAGE, SEGMENT, STRIP, HeadLayout
from bitlathe.jit.builder import Builder
from bitlathe.jit.sizes import CACHE_LINE
from bitlathe.jit.targets import Target
from bitlathe.jit.types import F32, I32, U8
from bitlathe.jit.values import Index, Pointer, Value
from bitlathe.kernels.cpu.attention.operands import HeadPage, Piece
from bitlathe.kernels.cpu.products.product import Product
from bitlathe.kernels.cpu.products.wide import Floats, Int16Pairs

_UNROLLED = 4  # cells; a key has a whole number of them
_SHORT_HEIGHTS = (1, 2, 3, 4)  # decoding has so few rows that a full tile would mostly idle


@dataclass(frozen=True)
class Tiling:
    product: Product
    rows: int
    keys: int  # that one tile scores; a power of two

    @classmethod
    def of(cls, target: Target, layout: HeadLayout) -> "Tiling":
        product = Int16Pairs() if layout.format.is_integer else Floats()
        rows, columns = target.tiles[product.primitive]
        return cls(product, rows, min(max(1 << columns.bit_length() - 1, STRIP), PAGE))

    def heights(self, v: Builder, rows: Value) -> Iterator[int]:
        """Generates the loop's body once for each height. The lowest that holds the rows runs."""
        lower = 0
        for height in (*(h for h in _SHORT_HEIGHTS if h < self.rows), self.rows):
            with v.when((rows > lower) & (rows <= height)):
                yield height
            lower = height


class _Sums:
    """`rows` by `columns` sums, in registers."""

    def __init__(self, v: Builder, product: Product, rows: int, columns: int) -> None:
        self.v, self.product, self.lanes = v, product, v.lanes()
        zero = v.constant(0, product.sum, self.lanes)
        self.rows = [[v.variable(zero) for _ in range(0, columns, self.lanes)] for _ in range(rows)]

    def add(
        self, cells: Pointer, pitch: int, strips: Sequence[Pointer], ahead: Value | None
    ) -> None:
        """Row n of the sums gains `cells[n * pitch]` times the strips' cells.

        Meanwhile it asks for what lies `ahead` bytes further on, a line for each that it reads:
        processors drop most of a burst of such requests.
        """
        v, product, codes = self.v, self.product, self.lanes * self.product.depth
        loaded = []
        for strip in strips:
            if ahead is not None:
                (strip.view(U8) + ahead).prefetch(level=2)
            parts = (strip + at for at in range(0, STRIP * product.depth, codes))
            loaded += [part.load(codes).to(product.weight) for part in parts]
        for index, row in enumerate(self.rows):
            cell = (cells + index * pitch).view(I32).load()
            factor = v.broadcast(cell, self.lanes).view(product.activation)
            for total, other in zip(row, loaded, strict=True):
                added = v.primitive(product.primitive, total.value, factor, other)
                total.value = v.primitive("pin", added)

    def floats(self) -> Iterator[tuple[int, int, Value]]:
        """Each vector with its row and first column."""
        for index, row in enumerate(self.rows):
            for vector, total in enumerate(row):
                yield index, vector * self.lanes, total.value.to(F32)


@dataclass(frozen=True)
class Products:
    """For the keys `first` to `stop` of the segment at `start`. Rows are `SEGMENT` long."""

    tiling: Tiling
    piece: Piece
    start: Value
    first: Value
    stop: Value
    is_cold: Value  # whether the pages still have to come from memory

    def score(
        self, height: int, queries: Pointer, scales: Pointer, key_scales: Pointer, scores: Pointer
    ) -> None:
        """It scores whole tiles, so also some keys before `first` and after `stop`."""
        v, layout, width = self.piece.v, self.piece.operands.layout, self.tiling.keys
        columns, cell = layout.key_columns, layout.format.cell
        ahead = self._ahead(layout.key_bytes)  # the values of these keys
        with v.loop(self.first & -width, self.stop, width) as key:
            keys = self.piece.page(self.start + key).keys + (key & (PAGE - 1)) * columns
            sums = _Sums(v, self.tiling.product, height, width)
            with v.loop(0, columns, _UNROLLED * cell) as first:
                for column in (first + step * cell for step in range(_UNROLLED)):
                    own = keys + column * STRIP
                    strips = [own + at * columns for at in range(0, width, STRIP)]
                    sums.add(queries + column, columns, strips, ahead)
            for row, at, vector in sums.floats():
                scaled = vector * (key_scales + (key + at)).load(sums.lanes) * (scales + row).load()
                (scores + (row * SEGMENT + at + key)).store(scaled)

    def weigh(self, height: int, weights: Pointer, totals: Pointer) -> None:
        v, layout = self.piece.v, self.piece.operands.layout
        columns, cell = layout.value_columns, layout.format.cell
        # A low tile may be wider, so that it reads each row of values in one go.
        spare = max(self.tiling.rows // height, 1)
        width = gcd(columns, self.tiling.keys << spare.bit_length() - 1)
        with v.loop(0, columns, width) as left:
            sums = _Sums(v, self.tiling.product, height, width)
            with v.loop(self.first & -PAGE, self.stop, PAGE) as top:
                page = self.piece.page(self.start + top)
                values, ahead = page.values + left * cell, self._to_next_keys(page, top)
                first, stop = v.maximum(self.first & -cell, top), v.minimum(self.stop, top + PAGE)
                with v.loop(first, stop, cell) as key:
                    row = values + (key - top) * columns
                    strips = [row + at * cell for at in range(0, width, STRIP)]
                    sums.add(weights + key, SEGMENT, strips, ahead)
            for index, at, vector in sums.floats():
                (totals + (index * columns + at + left)).store(vector)

    def _to_next_keys(self, page: HeadPage, top: Value) -> Value | None:
        """The bytes from this page's values to the next piece's keys. It fetches their scales."""
        if not self.piece.operands.is_cached:
            return None
        upcoming = self.piece.next_page(self.start + top)
        for scales in (upcoming.key_scales, upcoming.value_scales):
            for strip in range(0, PAGE, STRIP):
                (scales + strip).prefetch(level=2)
        return self._ahead(upcoming.keys.address - page.values.address)

    def _ahead(self, distance: Index) -> Value | None:
        v = self.piece.v
        if not self.piece.operands.is_cached:  # the pages were written a moment ago
            return None
        return v.select(self.is_cold, v.index(distance), CACHE_LINE)
