"""The micro-kernel for targets with a matrix unit: 16 or 32 rows against a stage of bytes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from bitlathe.formats.panels import BLOCK, QUAD, QUADS
from bitlathe.jit.builder import Builder
from bitlathe.jit.targets.matrix_unit import TILE_ROW_BYTES, TILE_ROWS, MatrixUnit
from bitlathe.jit.types import I32
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.activations import EncodedRows, row_stride
from bitlathe.kernels.cpu.operands import Staged
from bitlathe.kernels.cpu.products import Arithmetic
from bitlathe.kernels.cpu.tile import flush

HEIGHTS = (2 * TILE_ROWS, TILE_ROWS)
_LANES = TILE_ROW_BYTES // I32.size
_OUTPUTS = 2 * _LANES

# Tiles 0 to 3 are the sums. Operands are one block deep, since a scale may change with each.
_ACTIVATIONS, _WEIGHTS = 4, 6
_SHAPES = (
    [(TILE_ROWS, TILE_ROW_BYTES)] * 4 + [(TILE_ROWS, BLOCK)] * 2 + [(QUADS, TILE_ROW_BYTES)] * 2
)


@dataclass(frozen=True)
class MatrixTile:
    unit: MatrixUnit

    def multiply(
        self, top: EncodedRows, height: int, weights: Staged, totals: Pointer, stop: Value
    ) -> None:
        """As `multiply_tile`, for `height` rows from `top` and the stage's columns up to `stop`."""
        unit, v, segment = self.unit, self.unit.v, top.arithmetic.segment
        halves = range(height // TILE_ROWS)
        quarters = [(half, side) for half in halves for side in (0, 1)]
        stride = row_stride(top.arithmetic, top.padded_columns)
        sums = v.stack(I32, height * _OUTPUTS)
        with v.loop(weights.first, stop, segment) as start:
            for tile in range(len(quarters)):
                unit.zero(tile)
            with v.loop(start, v.minimum(start + segment, stop), BLOCK) as column:
                quads = weights.buffer + (column - weights.first) * _OUTPUTS
                for side in (0, 1):
                    unit.load(_WEIGHTS + side, quads + side * TILE_ROW_BYTES, _OUTPUTS * QUAD)
                for half in halves:
                    codes = top.from_row(half * TILE_ROWS).codes(column)
                    unit.load(_ACTIVATIONS + half, codes, stride)
                for tile, (half, side) in enumerate(quarters):
                    unit.dot(tile, _ACTIVATIONS + half, _WEIGHTS + side)
            for tile, (half, side) in enumerate(quarters):
                corner = sums + (half * TILE_ROWS * _OUTPUTS + side * _LANES)
                unit.store(tile, corner, _OUTPUTS * I32.size)
            with v.loop(height) as row:
                own = (sums + row * _OUTPUTS).load(_OUTPUTS).split(_LANES)
                flush(v, [own], [top.from_row(row)], weights, totals + row * _OUTPUTS, start)


@contextmanager
def matrix_tile(v: Builder, arithmetic: Arithmetic, outputs: int) -> Iterator[MatrixTile | None]:
    """The target's matrix unit, set up for this block, if it has one that suits the arithmetic."""
    suits = arithmetic.product.primitive == "dot4_unsigned" and arithmetic.segment >= BLOCK
    if v.target.matrix_unit is None or not suits or outputs != _OUTPUTS:
        yield None
        return
    unit = v.target.matrix_unit(v)
    with unit.configured(_SHAPES):
        yield MatrixTile(unit)
