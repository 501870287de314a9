"""A tile of sums in registers, and the instructions that add to it."""

from collections.abc import Callable, Iterable, Sequence

from bitlathe.formats.panels import QUAD
from bitlathe.jit.builder import Builder
from bitlathe.jit.types import F32, F64, I8, U8, U32
from bitlathe.jit.values import Pointer, Value, Variable
from bitlathe.kernels.cpu.products import Product

Weights = Callable[[int, int], Value]  # loads the operand for a column and a vector's number


class Sums:
    """`rows` by `vectors` registers, each with the sums of `lanes` outputs."""

    def __init__(self, v: Builder, product: Product, rows: int, vectors: int, lanes: int) -> None:
        self._v, self._product, self._vectors, self._lanes = v, product, vectors, lanes
        zero = v.constant(0, product.sum, lanes * 32 // product.sum.bits)
        self._sums: list[list[Variable]] = [
            [v.variable(zero) for _ in range(vectors)] for _ in range(rows)
        ]

    def add(self, rows: Sequence[Pointer], weights: Weights, columns: Iterable[int]) -> None:
        """One instruction for each column, row and vector."""
        v, product = self._v, self._product
        order = -1 if product.activation == U8 else 1  # the unsigned side comes first
        for column in columns:
            vectors = [weights(column, vector) for vector in range(self._vectors)]
            for row, row_sums in zip(rows, self._sums, strict=True):
                activations = self._broadcast(row + column)
                updated = [
                    v.primitive(product.primitive, sums.value, *(vector, activations)[::order])
                    for vector, sums in zip(vectors, row_sums, strict=True)
                ]
                for sums, value in zip(row_sums, updated, strict=True):
                    sums.value = v.primitive("pin", value)

    def __getitem__(self, place: tuple[int, int]) -> Value:
        row, vector = place
        return self._sums[row][vector].value

    def _broadcast(self, codes: Pointer) -> Value:
        return self._v.broadcast(codes.view(F32).load(), self._lanes).view(self._product.activation)


class BoundedSums(Sums):
    """The same sums by `dot8_bounded`, which takes two quads at once."""

    def add(self, rows: Sequence[Pointer], weights: Weights, columns: Iterable[int]) -> None:
        v = self._v
        for column in list(columns)[::2]:
            quads = column, column + QUAD
            vectors = [[weights(quad, vector) for quad in quads] for vector in range(self._vectors)]
            for row, row_sums in zip(rows, self._sums, strict=True):
                activations = [self._broadcast(row + quad) for quad in quads]
                for pair, sums in zip(vectors, row_sums, strict=True):
                    updated = v.primitive("dot8_bounded", sums.value, *activations, *pair)
                    sums.value = v.primitive("pin", updated)


class SquareSums(Sums):
    """The same sums by `dot8_square`: a register has two outputs of two rows, eight columns deep.

    A pair of rows has two registers for each vector: outputs 0 and 1, then outputs 2 and 3.
    """

    def add(self, rows: Sequence[Pointer], weights: Weights, columns: Iterable[int]) -> None:
        v = self._v
        for column in list(columns)[::2]:
            eights = [(row + column).view(F64).load() for row in rows]
            pairs = [v.join(eights[top : top + 2]).view(I8) for top in range(0, len(rows), 2)]
            for vector in range(self._vectors):
                first, second = (weights(column + step, vector).view(U32) for step in (0, QUAD))
                for half, picks in enumerate(([0, 4, 1, 5], [2, 6, 3, 7])):
                    outputs = first.shuffle(picks, second).view(U8)
                    for index, pair in enumerate(pairs):
                        sums = self._sums[2 * index + half][vector]
                        updated = v.primitive("dot8_square", sums.value, outputs, pair)
                        sums.value = v.primitive("pin", updated)

    def __getitem__(self, place: tuple[int, int]) -> Value:
        row, vector = place
        low, high = (self._sums[row - row % 2 + half][vector].value for half in (0, 1))
        return low.shuffle(range(row % 2, 8, 2), high)


def fastest_sums(
    v: Builder, product: Product, rows: int, vectors: int, lanes: int, *, run: int
) -> Sums:
    """Sums to which consecutive columns will be added, a multiple of `run` at a time."""
    square = "dot8_square" in v.target.tiles and product.primitive == "dot4_unsigned"
    if product.primitive == "dot8_bounded":
        return BoundedSums(v, product, rows, vectors, lanes)
    kind = SquareSums if square and rows % 2 == 0 and run % (2 * QUAD) == 0 else Sums
    return kind(v, product, rows, vectors, lanes)
