"""A unit that multiplies whole tiles of bytes, defined in generic IR. AMX is the real one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from bitlathe.jit.builder import Builder
from bitlathe.jit.types import I8, I32, U8
from bitlathe.jit.values import Index, Pointer

TILE_ROWS = 16
TILE_ROW_BYTES = 64
_SUMS = TILE_ROW_BYTES // I32.size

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

    def dot(self, sums: int, signed: int, unsigned: int) -> None:
        """To I32 `sums[r][c]`, add quad `q` of `signed[r]` times quad `c` of `unsigned[q]`."""
        v, ((out, _), (left, (rows, width)), (right, (quads, _))) = (
            self.v,
            (self._tiles[tile] for tile in (sums, signed, unsigned)),
        )
        assert width == 4 * quads
        with v.loop(rows) as row, v.loop(quads) as quad:
            line = out.view(I32) + row * _SUMS
            four = v.broadcast((left.view(I32) + row * _SUMS + quad).load(), _SUMS).view(I8)
            weights = (right + quad * TILE_ROW_BYTES).load(TILE_ROW_BYTES)
            line.store(v.primitive("dot4_unsigned", line.load(_SUMS), weights, four))
