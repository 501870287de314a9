"""Visiting an operand's elements in the order of the output, whatever its strides.

A *walk* is a few integers: the operand's extent, a number of axes, and each axis's length and
stride, innermost first. Axes that continue one another are merged. A stretched one has stride 0.
"""

import struct
from dataclasses import dataclass

from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.problems.elementwise import Shape


def pack_walk(shape: Shape, strides: Shape, out_shape: Shape) -> bytes:
    """Strides count elements. There are always two axes or more."""
    moving = [step * (length > 1) for length, step in zip(shape, strides, strict=True)]
    moving = [0] * (len(out_shape) - len(shape)) + moving
    axes: list[list[int]] = []
    for length, stride in zip(reversed(out_shape), reversed(moving), strict=True):
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1][0] *= length
        elif length > 1:
            axes.append([length, stride])
    axes += [[1, 0]] * (2 - len(axes))
    extent = 1 + sum((length - 1) * stride for length, stride in axes)
    numbers = [extent, len(axes), *(number for axis in axes for number in axis)]
    return struct.pack(f"{len(numbers)}q", *numbers)


def nibble_strides(shape: Shape) -> Shape:
    """Of packed codes, where a row of odd length ends with an unused nibble."""
    strides = [1]
    for length in reversed(shape):
        strides.append(strides[-1] * length + (length % 2 if len(strides) == 1 else 0))
    return tuple(reversed(strides[:-1]))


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
