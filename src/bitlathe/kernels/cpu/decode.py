"""Decoding packed weights in registers. `formats/panels.py` describes what is read."""

import math
from dataclasses import dataclass
from functools import reduce
from operator import or_

from bitlathe.formats.panels import BLOCK, LINE, PANEL, QUAD, planes
from bitlathe.formats.weights import WeightFormat
from bitlathe.jit.builder import Builder
from bitlathe.jit.types import F32, I16, I32, TYPE_OF, U8, U32
from bitlathe.jit.values import Index, Pointer, Value


@dataclass(frozen=True)
class Scaling:
    """A group's scale and offset for each lane, in F32."""

    scale: Value
    offset: Value | None


@dataclass(frozen=True)
class Strip:
    """Neighbouring rows of one panel, one for each lane."""

    format: WeightFormat
    lanes: int
    lines: Pointer
    floats: Pointer

    def block(self, column: Value) -> Pointer:
        """The first line of the block that starts at `column`."""
        return self.lines + column * (self.format.number.bits * LINE // BLOCK)

    def codes(self, column: Value, quad: int) -> Value:
        """Four U8 codes for each row, from that quad of the block that starts at `column`."""
        block, parts = self.block(column), []
        for plane in planes(self.format.number.bits):
            line, shift = plane.place(quad)
            # Whole lanes shift, since x86 has no byte shift; the mask drops the neighbour's bits.
            bits = (block + line * LINE).view(U32).load(self.lanes)
            moved = bits >> shift - plane.low if shift >= plane.low else bits << plane.low - shift
            parts.append(moved & (plane.mask << plane.low) * 0x01010101)
        return reduce(or_, parts).view(U8)

    def scaling(self, column: Value) -> Scaling:
        format = self.format
        group = 0 if format.group is None else column.to(U32) // format.group
        floats = self.floats + group * (format.parts * PANEL)
        offset = (floats + PANEL).load(self.lanes).to(F32) if format.offset else None
        return Scaling(floats.load(self.lanes).to(F32), offset)


@dataclass(frozen=True)
class PackedMatrix:
    """One matrix in panels, as generated code finds it."""

    format: WeightFormat
    start: Pointer  # U8
    rows: Value
    columns: Value

    @property
    def panels(self) -> Value:
        return (self.rows + (PANEL - 1)) // PANEL

    @property
    def padded_columns(self) -> Value:
        return (self.columns + (BLOCK - 1)) & -BLOCK

    @property
    def panel_bytes(self) -> Value:
        return self.padded_columns * (self.format.number.bits * LINE // BLOCK)

    def strip(self, panel: Value, first_row: Index, lanes: int) -> Strip:
        format = self.format
        size = format.group
        groups = 1 if size is None else (self.padded_columns + (size - 1)) // size
        floats = (self.start + self.panels * self.panel_bytes).view(TYPE_OF[format.scale_dtype])
        return Strip(
            format,
            lanes,
            self.start + panel * self.panel_bytes + first_row * QUAD,
            floats + panel * groups * (format.parts * PANEL) + first_row,
        )

    def strips(self, v: Builder, first_panel: Value, rows: int) -> list[Strip]:
        """A register's worth each. Past the last panel they repeat it, so loads stay in bounds."""
        lanes = min(v.lanes(), PANEL)
        return [
            self.strip(v.minimum(first_panel + row // PANEL, self.panels - 1), row % PANEL, lanes)
            for row in range(0, rows, lanes)
        ]


def uniform_columns(format: WeightFormat) -> int:
    """Aligned runs of this many columns lie within one block and one group."""
    return math.gcd(BLOCK, format.group or 0)


def as_words(codes: Value, pair: int, format: WeightFormat) -> Value:
    """The first or second two codes of each quad as I16, less the zero code."""
    zeros = codes.builder.constant(0, U8, codes.lanes)
    picks = (
        lane
        for first in range(2 * pair, codes.lanes, QUAD)
        for lane in (first, codes.lanes, first + 1, codes.lanes)
    )
    return codes.shuffle(picks, zeros).view(I16) - format.zero_code


def column_of(codes: Value, column: int) -> Value:
    """One code of each quad, as I32."""
    return (codes.view(U32) >> 8 * column & 0xFF).view(I32)


def as_floats(codes: Value, scaling: Scaling, format: WeightFormat) -> Value:
    """The weights that I32 codes stand for."""
    steps = (codes - format.zero_code).to(F32)
    if scaling.offset is None:
        return steps * scaling.scale
    return codes.builder.multiply_add(steps, scaling.scale, scaling.offset)
