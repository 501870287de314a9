"""Writing keys and values into their pages."""

from dataclasses import dataclass

import torch

from bitlathe.formats.pages import PAGE, STRIP, HeadLayout
from bitlathe.jit.builder import Builder
from bitlathe.jit.shuffles import interleaved, transposed
from bitlathe.jit.types import I8, I16, I32, TYPE_OF, Type
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.attention import rows
from bitlathe.kernels.cpu.attention.operands import Operands, Piece

_OF_BYTES = {type.size: type for type in (I8, I16, I32)}
_HALF = STRIP // 2  # every key has a whole number of times this many cells


@dataclass(frozen=True)
class StoreKeys:
    layout: HeadLayout
    dtype: torch.dtype
    is_cached: bool

    def generate(self, v: Builder) -> None:
        operands = Operands(v, self.layout, self.is_cached)
        with v.loop(*v.share(operands.runs * operands.key_heads)) as item:
            piece = Piece(operands, item // operands.key_heads, item % operands.key_heads)
            with v.loop(piece.position & -STRIP, piece.position + piece.count, STRIP) as top:
                strip = _Strip(piece, top, TYPE_OF[self.dtype])
                strip.store_keys()
                strip.store_values()


class _Strip:
    """The positions from `top` on. Those that are not the piece's keep what they hold."""

    def __init__(self, piece: Piece, top: Value, source: Type) -> None:
        self.v, self.piece, self.source = piece.v, piece, source
        self.layout, self.page, self.row = piece.operands.layout, piece.page(top), top & (PAGE - 1)
        self.first = self.v.maximum(piece.position - top, 0)
        self.stop = self.v.minimum(piece.position + piece.count - top, STRIP)
        self.first_token = top + self.first - piece.position

    def store_keys(self) -> None:
        """A key is a column of its strip, so the codes are transposed, a cell at a time."""
        v, format, columns = self.v, self.layout.format, self.layout.key_columns
        cell, cells = _OF_BYTES[format.dtype.itemsize * format.cell], columns // format.cell
        codes = self._encoded("key", self.layout.depth, columns, format.key_norm).view(cell)
        strip = (self.page.keys + self.row * columns).view(cell)
        is_own = rows.is_inside(v.index(0), self.first, self.stop)
        with v.loop(0, cells, _HALF) as left:
            parts = [(codes + left + key * cells).load(_HALF) for key in range(STRIP)]
            for index, line in enumerate(
                transposed([v.join(parts[n::_HALF]) for n in range(_HALF)])
            ):
                _blend(strip + (left + index) * STRIP, line, is_own)

    def store_values(self) -> None:
        """The values of one cell lie interleaved."""
        v, layout, cell = self.v, self.layout, self.layout.format.cell
        columns, norm = layout.value_columns, layout.format.value_norm
        codes = self._encoded("value", layout.value_depth, columns, norm)
        with v.loop(self.first & -cell, self.stop, cell) as top:
            numbers = v.constant([n % cell for n in range(STRIP * cell)], I16) + top.to(I16)
            is_own = (numbers >= self.first.to(I16)) & (numbers < self.stop.to(I16))
            for left in range(0, columns, STRIP):
                parts = [(codes + (top + n) * columns + left).load(STRIP) for n in range(cell)]
                place = self.page.values + ((self.row + top) * columns + left * cell)
                _blend(place, interleaved(parts), is_own)

    def _encoded(self, name: str, depth: int, columns: int, norm: float) -> Pointer:
        """Store the scales, and return the codes as `[position][column]`."""
        v, piece, count = self.v, self.piece, self.stop - self.first

        def read(token: Value) -> list[Value]:
            row = piece.row(name, self.source, self.first_token + token, piece.head)
            piece.fetch_next_head(name, row, depth)
            strips = rows.load_strips(row, depth, columns)
            return rows.rotated(v, strips, self.layout.rotation) if name == "key" else strips

        codes, order = v.stack(self.page.keys.type, STRIP * columns), self.layout.format.order
        scales = rows.encode(read, count, codes + self.first * columns, columns, order, norm)
        (getattr(self.page, f"{name}_scales") + (self.row + self.first)).store(scales, count=count)
        return codes


def _blend(place: Pointer, values: Value, is_own: Value) -> None:
    place.store(place.builder.select(is_own, values, place.load(values.lanes)))
