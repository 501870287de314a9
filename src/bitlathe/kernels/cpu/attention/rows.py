"""One query, key or value as a list of strips, on its way from floats to codes."""

from functools import reduce
from operator import add

from bitlathe.formats.pages import STRIP, TINY
from bitlathe.formats.rotation import Rotation
from bitlathe.jit.builder import Builder
from bitlathe.jit.math import sqrt
from bitlathe.jit.types import F32, Type
from bitlathe.jit.values import Pointer, Value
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


def encoded(
    v: Builder, strips: list[Value], order: float | None, norm: float, type: Type
) -> tuple[list[Value], Value]:
    """The codes, which have that norm of that order, and their scale."""
    if order is None:
        return strips, v.constant(1, F32)
    combine = add if order == 2 else v.maximum
    squared = v.reduce(reduce(combine, [strip * strip for strip in strips]), combine)
    if order != 2:  # a maximum passes over NaN, but the scale must carry it
        squared += v.reduce(reduce(add, [strip * 0.0 for strip in strips]), add)
    scale = scale_for(squared, norm)
    factor = 1.0 / scale
    return [rounded(strip * factor, type) for strip in strips], scale
