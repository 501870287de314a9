"""Visiting an operand's elements in the order of the output, whatever its strides.

A *walk* is a few integers: the operand's extent, a number of axes, and each axis's length and
stride, innermost first. Axes that continue one another are merged. A stretched one has stride 0.
"""

import struct
from dataclasses import dataclass

from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.axes import merged_axes
from bitlathe.kernels.problems.elementwise import Layout, Shape


def pack_walk(layout: Layout, out_shape: Shape) -> bytes:
    """There are always two axes or more."""
    merged = merged_axes(out_shape, layout.stretched(len(out_shape)))
    axes = [(length, stride) for length, (stride,) in merged] + [(1, 0)] * (2 - len(merged))
    extent = 1 + sum((length - 1) * stride for length, stride in axes)
    numbers = [extent, len(axes), *(number for axis in axes for number in axis)]
    return struct.pack(f"{len(numbers)}q", *numbers)


@dataclass(frozen=True)
class Walk:
    """A packed walk, as generated code reads it. Axis 0 counts columns, and axis 1 rows."""

    numbers: Pointer  # I64

    @property
    def extent(self) -> Value:
        """Every offset below this one may be read."""
        return self.numbers.load()

    def length(self, axis: Value | int) -> Value:
        return (self.numbers + (2 * axis + 2)).load()

    def stride(self, axis: Value | int) -> Value:
        return (self.numbers + (2 * axis + 3)).load()

    def locate(self, position: Value) -> tuple[Value, Value, Value]:
        """The row and column that an output's position falls in, and the offset of that row."""
        v = position.builder
        row, column, offset = (v.variable(v.index(start)) for start in (0, position, 0))
        with v.when(position >= self.length(0)):  # so a contiguous operand costs no division
            column.value, rest = position % self.length(0), v.variable(position // self.length(0))
            row.value = rest.value % self.length(1)
            with v.loop(1, (self.numbers + 1).load()) as axis:
                length = self.length(axis)
                offset.value += rest.value % length * self.stride(axis)
                rest.value //= length
        return row.value, column.value, offset.value
