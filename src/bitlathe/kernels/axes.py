"""Folding the axes of strided operands into as few as can be."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each operand


def merged_axes(shape: Sequence[int], *strides: Sequence[int]) -> list[Axis]:
    """Innermost first. Axes of size 1 go, and neighbours that step as one become one."""
    axes: list[Axis] = []
    for size, *steps in reversed([*zip(shape, *strides, strict=True)]):
        if axes and steps == [axes[-1].size * step for step in axes[-1].strides]:
            axes[-1] = Axis(axes[-1].size * size, axes[-1].strides)
        elif size > 1:
            axes.append(Axis(size, tuple(steps)))
    return axes


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
