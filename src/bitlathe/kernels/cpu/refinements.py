"""Permutation, column scales, rotation and the low-rank term, around a matmul or a lookup."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import add
from typing import NamedTuple

from bitlathe.formats.panels import BLOCK, PANEL
from bitlathe.formats.rotation import Rotation
from bitlathe.jit.builder import Builder
from bitlathe.jit.sizes import round_up
from bitlathe.jit.types import F32, I64, U32
from bitlathe.jit.values import Index, Pointer, Value
from bitlathe.kernels.cpu.decode import PackedMatrix

BlockReader = Callable[[Value], Value]  # from a column to the block of F32 values that starts there

_ABREAST = 8  # vectors


def rotated_span(rotation: Rotation | None) -> int:
    """The shortest run of whole blocks and whole rotations."""
    return max(BLOCK, rotation.run if rotation else 0)


def rotate(v: Builder, rotation: Rotation, floats: Pointer, *, inverse: bool = False) -> None:
    """`Rotation.apply` on one `rotated_span` of F32, in place."""
    lanes, span = v.lanes(), rotated_span(rotation)
    gains = rotation.gains * (span // rotation.run)

    def scaled(first: int) -> Value:
        factors = rotation.gain if inverse else v.constant(gains[first : first + lanes], F32)
        return (floats + first).load(lanes) * factors

    def mixed(first: int, length: int) -> list[Value]:
        """A few vectors go abreast, so that none waits for its last result. Beyond those it is
        depth first, so that few values are live at once.
        """
        strides = [stride for stride in rotation.strides if stride < length]
        if length > _ABREAST * lanes:
            part = max(strides[-1] if length <= rotation.run else rotation.run, lanes)
            values = [x for start in range(first, first + length, part) for x in mixed(start, part)]
            strides = [stride for stride in strides if stride * rotation.radix > part]
        else:
            values = [scaled(start) for start in range(first, first + length, lanes)]
        for stride in strides:
            values = _butterflies(v, values, stride, rotation.radix)
        return values

    for first, value in zip(range(0, span, lanes), mixed(0, span), strict=True):
        signs = [math.copysign(1, gain) for gain in gains[first : first + lanes]]
        (floats + first).store(value * v.constant(signs, F32) if inverse else value)


def _butterflies(v: Builder, values: list[Value], stride: int, radix: int) -> list[Value]:
    """One factor of the Kronecker power, on consecutive vectors."""
    lanes = values[0].lanes

    def partners(vectors: list[Value], distance: int) -> list[Value]:
        """Where each element was, the one whose position differs in this bit."""
        if distance >= lanes:
            return [vectors[index ^ distance // lanes] for index in range(len(vectors))]
        return [vector.shuffle(lane ^ distance for lane in range(lanes)) for vector in vectors]

    pairs = list(zip(values, partners(values, stride), strict=True))
    if radix == 4:
        differences = partners([own - other for own, other in pairs], 2 * stride)
        return [a + b + far for (a, b), far in zip(pairs, differences, strict=True)]
    if stride >= lanes:
        return [b - a if index * lanes & stride else a + b for index, (a, b) in enumerate(pairs)]
    signs = v.constant([-1.0 if lane & stride else 1.0 for lane in range(lanes)], F32)
    return [v.multiply_add(own, signs, other) for own, other in pairs]


class Chunk(NamedTuple):
    """Columns `first` to `stop` of a row, padded to whole blocks, as F32 on the stack."""

    floats: Pointer
    first: Value
    stop: Value

    def read(self, column: Value) -> Value:
        return (self.floats + (column - self.first)).load(BLOCK)


@contextmanager
def rotated_chunks(
    v: Builder,
    read: BlockReader,
    columns: Value,
    rotation: Rotation | None,
    unit: int = BLOCK,
    *,
    inverse: bool = False,
) -> Iterator[Chunk]:
    """Loop over a row in rotated chunks, each of which starts at a multiple of `unit`.

    The last chunk takes in what is too short for a run, since that overlaps the run before it.
    """
    span = rotated_span(rotation)
    size, run = max(span, unit), rotation.run if rotation else 1
    floats, done = v.stack(F32, size + span), v.variable(v.index(0))
    with v.repeat(lambda: done.value < columns):
        first = done.value
        length = v.select(columns - first < size + run, columns - first, size)
        with v.loop(0, length, BLOCK) as within:
            (floats + within).store(read(first + within))
        if rotation:
            with v.loop(0, length, span) as start:
                if inverse:
                    start = round_up(length, span) - span - start
                if rotation.signed:
                    start = v.minimum(start, length - span)
                rotate(v, rotation, floats + start, inverse=inverse)
        yield Chunk(floats, first, first + round_up(length, BLOCK))
        done.value = first + length


def permuted(v: Builder, read: BlockReader, weights: PackedMatrix, floats: Pointer) -> BlockReader:
    """Read the row in the order of the weight's columns. `floats` has room for all of it."""
    with v.loop(0, weights.padded_columns, BLOCK) as column:
        (floats + column).store(read(column))
    order, last, block = (
        weights.extra("permutation").view(U32),
        weights.columns - 1,
        v.stack(F32, BLOCK),
    )

    def picked(column: Value) -> Value:
        block.store(v.constant(0, F32, BLOCK))
        with v.loop(v.minimum(weights.columns - column, BLOCK)) as within:
            index = (order + (column + within)).load().to(I64)
            (block + within).store((floats + v.minimum(index, last)).load())  # never off the row
        return block.load(BLOCK)

    return picked


def column_scaled(weights: PackedMatrix, column: Value, block: Value) -> Value:
    if not weights.format.column_scales:
        return block
    return block * (weights.extra("column_scales") + column).load(BLOCK).to(F32)


def project(v: Builder, weights: PackedMatrix, chunk: Chunk, projection: Pointer) -> None:
    """Add the chunk's part of `down @ row` to `projection`, which the first chunk clears."""
    down, columns = weights.extra("down"), weights.padded_columns
    with v.loop(weights.format.rank) as direction:
        sums = v.variable(v.constant(0, F32, BLOCK))
        with v.loop(chunk.first, chunk.stop, BLOCK) as column:
            line = down + (direction * columns + column)
            (line + (chunk.stop - chunk.first)).prefetch(level=2)  # for the next chunk
            factors = line.load(BLOCK).to(F32)
            sums.value = v.multiply_add(factors, chunk.read(column), sums.value)
        earlier = v.select(chunk.first > 0, (projection + direction).load(), 0.0)
        (projection + direction).store(earlier + v.reduce(sums.value, add))


def fetch_expansion(v: Builder, weights: PackedMatrix, first: Value) -> None:
    """What `expand` will read: a line for each direction, too far apart to be foreseen."""
    with v.loop(weights.format.rank) as direction:
        (weights.extra("up") + (direction * weights.panels * PANEL + first)).prefetch(level=2)


def expand(
    v: Builder, weights: PackedMatrix, projections: Sequence[Pointer], first: Value, outputs: int
) -> Pointer:
    """`projection @ up` as `[row][output]` for a tile. Past the last panel it repeats that."""
    up, rows = weights.extra("up"), weights.panels * PANEL
    starts = [v.minimum(first + output, rows - PANEL) for output in range(0, outputs, PANEL)]
    totals = [v.variable(v.constant(0, F32, outputs)) for _ in projections]
    with v.loop(weights.format.rank) as direction:
        factors = v.join([(up + (direction * rows + at)).load(PANEL).to(F32) for at in starts])
        for projection, total in zip(projections, totals, strict=True):
            total.value = v.multiply_add((projection + direction).load(), factors, total.value)
    result = v.stack(F32, len(totals) * outputs)
    for row, total in enumerate(totals):
        (result + row * outputs).store(total.value)
    return result


def low_rank_block(v: Builder, weights: PackedMatrix, row: Index, column: Value) -> Value:
    """One block of one row of `up.T @ down`."""
    up, down = weights.extra("up") + row, weights.extra("down") + column
    total = v.variable(v.constant(0, F32, BLOCK))
    with v.loop(weights.format.rank) as direction:
        factor = (up + direction * weights.panels * PANEL).load().to(F32)
        factors = (down + direction * weights.padded_columns).load(BLOCK).to(F32)
        total.value = v.multiply_add(factor, factors, total.value)
    return total.value
