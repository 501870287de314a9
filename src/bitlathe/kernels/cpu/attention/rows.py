"""Queries, keys and values as lists of strips, on their way from floats to codes."""

from collections.abc import Callable
from functools import reduce
from operator import add

from bitlathe.formats.pages import STRIP, TINY
from bitlathe.formats.rotation import Rotation
from bitlathe.jit.builder import Builder
from bitlathe.jit.math import sqrt
from bitlathe.jit.shuffles import reduced
from bitlathe.jit.types import F32, I32, Type
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.fused.evaluate import larger
from bitlathe.kernels.cpu.refinements import rotate, rotated_span


def load_strips(row: Pointer, depth: int, columns: int) -> list[Value]:
    """As F32, padded with zeros to `columns`."""
    v = row.builder
    counts = (
        None if depth - at >= STRIP else v.index(depth - at) for at in range(0, columns, STRIP)
    )
    return [(row + n * STRIP).load(STRIP, count=count).to(F32) for n, count in enumerate(counts)]


def store_strips(row: Pointer, strips: list[Value], depth: int) -> None:
    for at, strip in zip(range(0, depth, STRIP), strips, strict=False):
        count = None if depth - at >= STRIP else row.builder.index(depth - at)
        (row + at).store(strip.to(row.type), count=count)


def rotated(v: Builder, strips: list[Value], rotation: Rotation | None) -> list[Value]:
    if rotation is None:
        return strips
    columns = len(strips) * STRIP
    floats = v.stack(F32, columns)
    store_strips(floats, strips, columns)
    for start in range(0, columns, rotated_span(rotation)):
        rotate(v, rotation, floats + start)
    return load_strips(floats, columns, columns)


def scale_for(squared_norm: Value, norm: float) -> Value:
    """What a vector must be divided by to have that norm."""
    return sqrt(squared_norm + TINY) * (1 / norm)


def rounded(strip: Value, type: Type) -> Value:
    is_integer = type.kind == "signed"
    return (strip.builder.nearest_integer(strip) if is_integer else strip).to(type)


def across_lanes(
    vectors: Pointer, count: Value, most: int, combine: Callable[[Value, Value], Value]
) -> Value:
    """Reduce each of `count` strips to a lane. The other lanes, up to `most`, repeat the last."""
    places = (vectors.builder.minimum(count - 1, row) * STRIP for row in range(most))
    return reduced([(vectors + place).load(STRIP) for place in places], combine)


def encode(
    read: Callable[[Value], list[Value]],
    count: Value,
    codes: Pointer,
    columns: int,
    order: float | None,
    norm: float,
) -> Value:
    """Store `count` rows, at most a strip of them, as codes with that norm of that order.

    Returns a strip of their scales. Taken together, rows share the sums across lanes, the root and
    the division, which for one short row would be most of the work.
    """
    v = codes.builder
    if order is None:
        with v.loop(count) as row:
            store_strips(codes + row * columns, read(row), columns)
        return v.constant(1, F32, STRIP)
    floats, squares, factors = (v.stack(F32, STRIP * n) for n in (columns, STRIP, 1))
    combine = add if order == 2 else larger
    with v.loop(count) as row:
        strips = read(row)
        store_strips(floats + row * columns, strips, columns)
        (squares + row * STRIP).store(reduce(combine, [strip * strip for strip in strips]))
    scales = scale_for(across_lanes(squares, count, STRIP, combine), norm)
    factors.store(1.0 / scales)
    with v.loop(count) as row:
        strips, factor = (
            load_strips(floats + row * columns, columns, columns),
            (factors + row).load(),
        )
        store_strips(
            codes + row * columns, [rounded(x * factor, codes.type) for x in strips], columns
        )
    return scales


def is_inside(first_lane: Value, first: Value, stop: Value) -> Value:
    """Which lanes of a strip that counts on from `first_lane` are in that range."""
    numbers = first.builder.constant(list(range(STRIP)), I32) + first_lane.to(I32)
    return (numbers >= first.to(I32)) & (numbers < stop.to(I32))
