"""One piece of `C = alpha * A @ B + beta * C`, around the register tile of `linear`.

It is summed a *slab* of K at a time. The slab's part of B is packed into *stripes* that each fit
the L1 cache; then A, a *band* of rows at a time, which stays in L2 while it streams past every
stripe. Slabs are the same for every piece, so no bit of the result depends on the thread count, the
batch or the strides.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import add
from typing import NamedTuple

from bitlathe.jit.builder import Builder
from bitlathe.jit.sizes import CACHE_LINE, ceil_div
from bitlathe.jit.targets import Tile
from bitlathe.jit.types import I64, U8, U32, U64
from bitlathe.jit.values import Index, Pointer, Value
from bitlathe.kernels.cpu.blas.packing import UNSIGNED_BIAS, Matrix, Packer
from bitlathe.kernels.cpu.products import Product
from bitlathe.kernels.cpu.sums import fastest_sums

_STRIPE_BYTES, _FEWEST_STEPS = 16 << 10, 128
_BAND_ROWS = 192
LINE = CACHE_LINE // U32.size  # lanes


def slab_steps(tile: Tile) -> int:
    return max(_STRIPE_BYTES // (tile.columns * U32.size), _FEWEST_STEPS)


def band_rows(tile: Tile) -> int:
    return _BAND_ROWS // tile.rows * tile.rows


def _remainder(position: Value, unit: int) -> Value:
    return (position.view(U64) % unit).view(I64)  # unsigned, which is cheaper


class Memory(NamedTuple):
    """One thread's scratch memory, for pieces of up to `width` columns."""

    width: Value
    band: Pointer
    stripes: Pointer
    totals: Pointer
    biases: Pointer


@dataclass(frozen=True)
class Piece:
    """`rows` by `columns` outputs at the corner of `c`."""

    v: Builder
    product: Product
    memory: Memory
    factors: Sequence[Value]  # alpha and beta
    a: Matrix
    b: Matrix
    c: Matrix
    rows: Value
    columns: Value

    @property
    def tile(self) -> Tile:
        return self.v.target.tiles[self.product.primitive]

    def compute(self) -> None:
        v, tile, depth = self.v, self.tile, self.product.depth
        k, slab = self.a.columns, slab_steps(tile) * depth
        with v.loop(0, v.maximum(k, 1), slab) as first:  # an empty sum is still one slab
            steps = ceil_div(v.minimum(k - first, slab), v.lanes() * depth) * v.lanes()
            self._pack_stripes(self.b.from_corner(first, 0).transposed(), steps)
            with v.loop(0, self.rows, band_rows(tile)) as top:
                rows = v.minimum(self.rows - top, band_rows(tile))
                height = ceil_div(rows, tile.rows) * tile.rows
                self._pack_band(self.a.from_corner(top, first), height, steps)
                if self.product.weight == U8:
                    self._sum_biases(top, rows, steps, resume=first > 0)
                self._multiply(top, height, steps, resume=first > 0, last=first + slab >= k)

    # Scratch memory

    def _band_at(self, row: Value, step: Index, steps: Value) -> Pointer:
        """The band is [tile][square][row][step]."""
        height = self.tile.rows
        within = _remainder(row, height)
        return self.memory.band + (row - within) * steps + step * height + within * self.v.lanes()

    def _stripe_at(self, column: Value, step: Index, steps: Value) -> Pointer:
        """The stripes are [stripe][step][column]."""
        width = self.tile.columns
        within = _remainder(column, width)
        return self.memory.stripes + (column - within) * steps + step * width + within

    def _totals_at(
        self, top: Value, height: Value, row: Value, column: Value, *, whole_sum: Value
    ) -> Pointer:
        """[band][stripe][row][column], as tiles visit them. Whole sums all pass through one."""
        place = top * self.memory.width + column * height + row * self.tile.columns
        return (self.memory.totals + self.v.select(whole_sum, 0, place)).view(self.product.sum)

    def _pack_band(self, source: Matrix, height: Value, steps: Value) -> None:
        def store(row: Value, step: Value, square: Sequence[Value]) -> None:
            for offset, line in enumerate(square):
                self._band_at(row + offset, step, steps).store(line)

        Packer(self.v, self.product.activation, by_line=True, store=store).pack(
            source, height, steps
        )

    def _pack_stripes(self, source: Matrix, steps: Value) -> None:
        width = self.tile.columns

        def store(column: Value, step: Value, square: Sequence[Value]) -> None:
            start = self._stripe_at(column, step, steps)
            for offset, lanes in enumerate(square):
                (start + offset * width).store(lanes)

        Packer(self.v, self.product.weight, by_line=False, store=store).pack(
            source, ceil_div(self.columns, width) * width, steps
        )

    # Arithmetic

    def _multiply(
        self, top: Value, height: Value, steps: Value, *, resume: Value, last: Value
    ) -> None:
        """In the last slab each tile writes its part of C, whose misses hide behind the next."""
        v, product, tile, side = self.v, self.product, self.tile, self.v.lanes()
        vectors = tile.columns // side
        with v.loop(0, self.columns, tile.columns) as column, v.loop(0, height, tile.rows) as row:
            totals = self._totals_at(top, height, row, column, whole_sum=last & ~resume)
            for line in range(0, tile.rows * tile.columns, LINE):
                (totals + line).prefetch()
            with v.when(last):
                for offset in range(tile.rows):
                    self.c.at(top + row + offset, column).prefetch(level=2)
            band, stripe = self._band_at(row, 0, steps), self._stripe_at(column, 0, steps)
            sums = fastest_sums(v, product, tile.rows, vectors, side, run=side * product.depth)
            with v.loop(0, steps, side) as step:
                lines, weights = band + step * tile.rows, stripe + step * tile.columns

                def load(k: int, vector: int) -> Value:
                    place = weights + (k // product.depth * tile.columns + vector * side)
                    return place.load(side).view(product.weight)

                rows = [(lines + i * side).view(product.activation) for i in range(tile.rows)]
                sums.add(rows, load, range(0, side * product.depth, product.depth))
            places = {
                divmod(index, vectors): totals + index * side
                for index in range(tile.rows * vectors)
            }
            with v.when(resume):
                for position, place in places.items():
                    place.store(place.load(side) + sums[position])
            with v.when(~resume):
                for position, place in places.items():
                    place.store(sums[position])
            with v.when(last):
                self._finish(totals, top + row, column)

    def _sum_biases(self, top: Value, rows: Value, steps: Value, *, resume: Value) -> None:
        """What each row's totals gain from the bias that made B unsigned."""
        v, product, side = self.v, self.product, self.v.lanes()
        bias = v.constant(UNSIGNED_BIAS, U8, side * product.depth)
        with v.loop(rows) as row:
            sums = v.variable(v.constant(0, product.sum, side))
            with v.loop(0, steps, side) as step:
                line = self._band_at(row, step, steps).load(side).view(product.activation)
                sums.value = v.primitive(product.primitive, sums.value, bias, line)
            place = (self.memory.biases + top + row).view(product.sum)
            place.store(v.select(resume, place.load(), 0) + v.reduce(sums.value, add))

    def _finish(self, tile: Pointer, top: Value, column: Value) -> None:
        v, c, (height, width), working = self.v, self.c, self.tile, self.product.sum
        alpha, beta = self.factors
        with v.loop(v.minimum(self.rows - top, height)) as row:
            totals = (tile + row * width).load(width)
            if self.product.weight == U8:
                totals -= (self.memory.biases + top + row).view(working).load()
            result, out = v.variable(totals * alpha), c.from_corner(top + row, column)
            with v.when(beta.differs(0)):
                result.value += out.load(1, width)[0].to(working) * beta
            out.store_row(result.value.to(c.start.type))
