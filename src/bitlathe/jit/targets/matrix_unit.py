"""A unit that multiplies whole tiles, defined in generic IR. AMX is the real one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from bitlathe.jit.builder import Builder
from bitlathe.jit.types import BF16, F32, I8, I32, U8
from bitlathe.jit.values import Index, Pointer

TILE_ROWS = 16
TILE_ROW_BYTES = 64
_SUMS = TILE_ROW_BYTES // I32.size
# The primitives that it can do on tiles, with the types of their three operands.
TILE_PRODUCTS = {"dot4_unsigned": (I32, U8, I8), "dot2_bf16": (F32, BF16, BF16)}

Shape = tuple[int, int]  # rows, and bytes in each


class MatrixUnit:
    """Numbered tile registers of up to 16 rows of 64 bytes. Strides count bytes."""

    def __init__(self, v: Builder) -> None:
        self.v = v
        self._tiles: list[tuple[Pointer, Shape]] = []

    @contextmanager
    def configured(self, shapes: Sequence[Shape]) -> Iterator[None]:
        """Tiles exist, with these shapes, only inside this block."""
        self._tiles = [(self.v.stack(U8, TILE_ROWS * TILE_ROW_BYTES), shape) for shape in shapes]
        yield

    def zero(self, tile: int) -> None:
        self._tiles[tile][0].store(self.v.constant(0, U8, TILE_ROWS * TILE_ROW_BYTES))

    def load(self, tile: int, source: Pointer, stride: Index) -> None:
        register, (rows, width) = self._tiles[tile]
        with self.v.loop(rows) as row:
            (register + row * TILE_ROW_BYTES).store((source.view(U8) + row * stride).load(width))

    def store(self, tile: int, destination: Pointer, stride: Index) -> None:
        register, (rows, width) = self._tiles[tile]
        with self.v.loop(rows) as row:
            line = (register + row * TILE_ROW_BYTES).load(width)
            (destination.view(U8) + row * stride).store(line)

    def dot(self, primitive: str, sums: int, left: int, right: int) -> None:
        """To `sums[r][c]`, add lane `c` of each `right[q]` times lane `q` of `left[r]`."""
        v, (sum_type, right_type, left_type) = self.v, TILE_PRODUCTS[primitive]
        (out, _), (rows_start, (rows, width)), (steps_start, (steps, _)) = (
            self._tiles[tile] for tile in (sums, left, right)
        )
        assert width == I32.size * steps
        with v.loop(rows) as row, v.loop(steps) as step:
            line = out.view(sum_type) + row * _SUMS
            lane = v.broadcast((rows_start.view(I32) + row * _SUMS + step).load(), _SUMS)
            weights = (steps_start + step * TILE_ROW_BYTES).load(TILE_ROW_BYTES).view(right_type)
            line.store(v.primitive(primitive, line.load(_SUMS), weights, lane.view(left_type)))
