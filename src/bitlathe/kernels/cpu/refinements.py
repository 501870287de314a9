"""Rotation and the low-rank term, around a matmul and within a lookup."""

from collections.abc import Sequence
from operator import add

from bitlathe.formats.panels import BLOCK, PANEL
from bitlathe.formats.rotation import Rotation
from bitlathe.jit.builder import Builder
from bitlathe.jit.types import F32
from bitlathe.jit.values import Index, Pointer, Value
from bitlathe.kernels.cpu.decode import PackedMatrix


def rotated_span(rotation: Rotation | None) -> int:
    """The shortest run of whole blocks and whole rotations."""
    return max(BLOCK, rotation.run if rotation else 0)


def rotate(v: Builder, rotation: Rotation, floats: Pointer) -> None:
    """`Rotation.apply` on one `rotated_span` of F32, in place."""
    lanes = v.lanes()
    places = [floats + start for start in range(0, rotated_span(rotation), lanes)]
    values = [place.load(lanes) * rotation.gain for place in places]

    def partners(vectors: list[Value], distance: int) -> list[Value]:
        """Where each element was, the one whose position differs in this bit."""
        if distance >= lanes:
            return [vectors[index ^ distance // lanes] for index in range(len(vectors))]
        return [vector.shuffle(lane ^ distance for lane in range(lanes)) for vector in vectors]

    for stride in rotation.strides:
        pairs = list(zip(values, partners(values, stride), strict=True))
        if rotation.radix == 4:
            differences = partners([own - other for own, other in pairs], 2 * stride)
            values = [a + b + far for (a, b), far in zip(pairs, differences, strict=True)]
        else:
            values = [
                other + own * v.constant(_signs(index * lanes, lanes, stride), F32)
                for index, (own, other) in enumerate(pairs)
            ]
    for place, value in zip(places, values, strict=True):
        place.store(value)


def _signs(first: int, count: int, stride: int) -> list[float]:
    return [-1.0 if position & stride else 1.0 for position in range(first, first + count)]


def project(v: Builder, weights: PackedMatrix, row: Pointer, projection: Pointer) -> None:
    """`projection = down @ row`, for a padded row of F32."""
    down, columns = weights.extra("down"), weights.padded_columns
    with v.loop(weights.format.rank) as direction:
        sums = v.variable(v.constant(0, F32, BLOCK))
        with v.loop(0, columns, BLOCK) as column:
            factors = (down + (direction * columns + column)).load(BLOCK).to(F32)
            sums.value = v.multiply_add(factors, (row + column).load(BLOCK), sums.value)
        (projection + direction).store(v.reduce(sums.value, add))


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
