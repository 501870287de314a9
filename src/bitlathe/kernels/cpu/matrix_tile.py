"""The micro-kernel for targets with a matrix unit: 16 or 32 rows against a stage of weights."""

from collections.abc import Iterator
from contextlib import contextmanager

from bitlathe.formats.panels import BLOCK
from bitlathe.jit.builder import Builder
from bitlathe.jit.sizes import ceil_div
from bitlathe.jit.targets import Target
from bitlathe.jit.targets.matrix_unit import TILE_PRODUCTS, TILE_ROW_BYTES, TILE_ROWS, MatrixUnit
from bitlathe.jit.types import I32
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.activations import EncodedRows, row_stride
from bitlathe.kernels.cpu.operands import Staged
from bitlathe.kernels.cpu.products import Arithmetic
from bitlathe.kernels.cpu.tile import flush

_LANES = TILE_ROW_BYTES // I32.size
_OUTPUTS = 2 * _LANES
_ACTIVATIONS, _WEIGHTS = 4, 6  # the first of two tiles each; tiles 0 to 3 are the sums


def matrix_heights(target: Target, arithmetic: Arithmetic) -> tuple[int, ...]:
    """The heights of tile that the target's matrix unit takes over, if it suits the arithmetic.

    It rounds float sums otherwise than vectors do. Since a row's result must not depend on its
    batch, it then takes all rows, and the last few one by one.
    """
    suits = arithmetic.product.primitive in TILE_PRODUCTS and arithmetic.segment >= BLOCK
    if target.matrix_unit is None or not suits or arithmetic.tile(target).columns != _OUTPUTS:
        return ()
    return (2 * TILE_ROWS, TILE_ROWS) + (() if arithmetic.is_integer else (1,))


@contextmanager
def matrix_unit(v: Builder, arithmetic: Arithmetic) -> Iterator[MatrixUnit | None]:
    """Set up for this block. Operands are one block deep, since a scale may change with each."""
    if v.target.matrix_unit is None or not matrix_heights(v.target, arithmetic):
        yield None
        return
    unit, steps = v.target.matrix_unit(v), BLOCK // arithmetic.product.depth
    rows, weights = (TILE_ROWS, steps * I32.size), (steps, TILE_ROW_BYTES)
    with unit.configured([(TILE_ROWS, TILE_ROW_BYTES)] * 4 + [rows] * 2 + [weights] * 2):
        yield unit


def multiply_on_unit(
    unit: MatrixUnit, top: EncodedRows, height: int, weights: Staged, totals: Pointer, stop: Value
) -> None:
    """As `multiply_tile`, for `height` rows from `top` and the stage's columns up to `stop`."""
    v, segment, product = unit.v, top.arithmetic.segment, top.arithmetic.product
    halves = range(ceil_div(height, TILE_ROWS))
    quarters = [(half, side) for half in halves for side in (0, 1)]
    # A single row fills its tile with copies of itself.
    stride = 0 if height == 1 else row_stride(top.arithmetic, top.padded_columns)
    sums = v.stack(product.sum, len(halves) * TILE_ROWS * _OUTPUTS)
    with v.loop(weights.first, stop, segment) as start:
        for tile in range(len(quarters)):
            unit.zero(tile)
        with v.loop(start, v.minimum(start + segment, stop), BLOCK) as column:
            for side in (0, 1):
                unit.load(_WEIGHTS + side, weights.place(column, 0, side), _OUTPUTS * I32.size)
            for half in halves:
                unit.load(_ACTIVATIONS + half, top.from_row(half * TILE_ROWS).codes(column), stride)
            for tile, (half, side) in enumerate(quarters):
                unit.dot(product.primitive, tile, _ACTIVATIONS + half, _WEIGHTS + side)
        for tile, (half, side) in enumerate(quarters):
            corner = sums + (half * TILE_ROWS * _OUTPUTS + side * _LANES)
            unit.store(tile, corner, _OUTPUTS * I32.size)
        with v.loop(height) as row:
            own = (sums + row * _OUTPUTS).load(_OUTPUTS).split(_LANES)
            flush(v, [own], [top.from_row(row)], weights, totals + row * _OUTPUTS, start)
