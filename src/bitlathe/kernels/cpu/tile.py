"""The micro-kernel: a few rows of activations against a few vectors of outputs."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from bitlathe.formats.panels import BLOCK
from bitlathe.jit.builder import Builder
from bitlathe.jit.types import F32
from bitlathe.jit.values import Pointer, Value, Variable
from bitlathe.kernels.cpu.activations import EncodedRows
from bitlathe.kernels.cpu.operands import Operands
from bitlathe.kernels.cpu.products import Product


class Sums:
    """A tile of sums in registers: `rows` by `vectors`, each of `lanes` outputs."""

    def __init__(self, v: Builder, product: Product, rows: int, vectors: int, lanes: int) -> None:
        self._v, self._product, self._vectors, self._lanes = v, product, vectors, lanes
        zero = v.constant(0, product.sum, lanes * 32 // product.sum.bits)
        self._sums: list[list[Variable]] = [
            [v.variable(zero) for _ in range(vectors)] for _ in range(rows)
        ]

    def add(
        self, rows: Sequence[Pointer], weights: Callable[[int, int], Value], columns: Iterable[int]
    ) -> None:
        """One instruction for each column, row and vector. `weights(column, vector)` loads one."""
        v, product = self._v, self._product
        for column in columns:
            vectors = [weights(column, vector) for vector in range(self._vectors)]
            for row, row_sums in zip(rows, self._sums, strict=True):
                lane = (row + column).view(F32).load()
                activations = v.broadcast(lane, self._lanes).view(product.activation)
                updated = [
                    v.primitive(product.primitive, sums.value, vector, activations)
                    for vector, sums in zip(vectors, row_sums, strict=True)
                ]
                for sums, value in zip(row_sums, updated, strict=True):
                    sums.value = v.primitive("pin", value)

    def __getitem__(self, place: tuple[int, int]) -> Value:
        row, vector = place
        return self._sums[row][vector].value


def multiply_tile(
    v: Builder,
    rows: Sequence[EncodedRows],
    weights: Operands,
    totals: Pointer,
    first: Value,
    stop: Value,
) -> None:
    """Add columns `first` to `stop` to F32 `totals[row][output]`. `first` starts a span."""
    arithmetic = rows[0].arithmetic
    segment, product = arithmetic.segment, arithmetic.product
    new_sums = partial(Sums, v, product, len(rows), weights.vectors, weights.lanes)

    with v.loop(first, stop, arithmetic.span) as start:
        if segment > BLOCK:
            sums = new_sums()
            with v.loop(start, v.minimum(start + segment, stop), BLOCK) as column:
                codes = [row.codes(column) for row in rows]
                sums.add(codes, weights.block(column), range(0, BLOCK, product.depth))
            _flush(v, sums, rows, weights, totals, start)
        else:
            codes, block = [row.codes(start) for row in rows], weights.block(start)
            for within in range(0, BLOCK, segment):
                sums = new_sums()
                sums.add(codes, block, range(within, within + segment, product.depth))
                _flush(v, sums, rows, weights, totals, start + within)


def _flush(
    v: Builder,
    sums: Sums,
    rows: Sequence[EncodedRows],
    weights: Operands,
    totals: Pointer,
    column: Value,
) -> None:
    """Scale the sums of the segment that starts at `column`, and add them to the totals."""
    arithmetic, lanes, vectors = rows[0].arithmetic, weights.lanes, range(weights.vectors)
    scalings = [weights.scaling(column, vector) for vector in vectors if arithmetic.is_integer]
    for index, row in enumerate(rows):
        note = row.note(column)
        scale, code_sum = note.load(), (note + 1).load()
        for vector in vectors:
            place = totals + (index * weights.vectors + vector) * lanes
            value = arithmetic.product.total(sums[index, vector])
            if not arithmetic.is_integer:
                place.store(place.load(lanes) + value)
                continue
            if arithmetic.bias_code:  # exact: with byte activations every term is under 2**24
                value = v.multiply_add(code_sum, -arithmetic.bias_code, value)
            scaling = scalings[vector]
            value *= scaling.scale
            if scaling.offset is not None:
                value = v.multiply_add(code_sum, scaling.offset, value)
            place.store(v.multiply_add(value, scale, place.load(lanes)))
