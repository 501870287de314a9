"""Writing keys and values into their pages."""

from dataclasses import dataclass

import torch

from bitlathe.formats.pages import PAGE, STRIP, HeadLayout
from bitlathe.jit.builder import Builder
from bitlathe.jit.types import I8, I16, I32, TYPE_OF
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.attention.operands import HeadPage, Operands, Piece
from bitlathe.kernels.cpu.attention.rows import encoded, load_strips, rotated, store_strips

_OF_BYTES = {type.size: type for type in (I8, I16, I32)}


@dataclass(frozen=True)
class StoreKeys:
    layout: HeadLayout
    dtype: torch.dtype
    is_cached: bool

    def generate(self, v: Builder) -> None:
        operands, type = Operands(v, self.layout, self.is_cached), TYPE_OF[self.dtype]
        with v.loop(*v.share(operands.runs * operands.key_heads)) as item:
            piece = Piece(operands, item // operands.key_heads, item % operands.key_heads)
            with v.loop(piece.count) as token:
                position = piece.position + token
                page, row = piece.page(position), position & (PAGE - 1)
                self._key(v, piece.row("key", type, token, piece.head), page, row)
                self._value(v, piece.row("value", type, token, piece.head), page, row)

    def _key(self, v: Builder, key: Pointer, page: HeadPage, row: Value) -> None:
        """A key is a column of its strip, so it goes there a cell at a time."""
        layout, format, type = self.layout, self.layout.format, page.keys.type
        columns = layout.key_columns
        strips = rotated(v, load_strips(key, layout.depth, columns), layout.rotation)
        codes, scale = encoded(v, strips, format.order, format.key_norm, type)
        (page.key_scales + row).store(scale)
        staging, cell = v.stack(type, columns), _OF_BYTES[type.size * format.cell]
        store_strips(staging, codes, columns)
        column = (page.keys + (row & -STRIP) * columns).view(cell) + (row & (STRIP - 1))
        with v.loop(columns // format.cell) as index:
            (column + index * STRIP).store((staging.view(cell) + index).load())

    def _value(self, v: Builder, value: Pointer, page: HeadPage, row: Value) -> None:
        """Two integer values lie interleaved, so each keeps the other's lanes."""
        layout, format, cell = self.layout, self.layout.format, self.layout.format.cell
        strips = load_strips(value, layout.value_depth, layout.value_columns)
        codes, scale = encoded(v, strips, format.order, format.value_norm, page.values.type)
        (page.value_scales + row).store(scale)
        start, lanes = page.values + (row & -cell) * layout.value_columns, range(STRIP * cell)
        is_own = v.constant([n % cell for n in lanes], I16).equals((row & (cell - 1)).to(I16))
        for index, strip in enumerate(codes):
            place = start + index * len(lanes)
            spread = strip.shuffle(lane // cell for lane in lanes)
            place.store(v.select(is_own, spread, place.load(len(lanes))))
