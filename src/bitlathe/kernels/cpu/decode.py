"""Reading packed weights into registers. `formats/panels.py` describes what is read."""

import math
from dataclasses import dataclass
from functools import cache, partial, reduce
from operator import or_
from typing import Any

from bitlathe.formats.codebook import RAMPS
from bitlathe.formats.integer_range import IntegerRange
from bitlathe.formats.panels import BLOCK, LINE, PANEL, QUAD, QUADS, extra_offset, planes
from bitlathe.formats.scale_blocks import SLOT_BITS, ScaleBlock
from bitlathe.formats.weights import POWER_OF_TWO, WeightFormat
from bitlathe.jit.builder import Builder
from bitlathe.jit.sizes import ceil_div, round_up
from bitlathe.jit.types import F16, F32, I32, TYPE_OF, U8, U16, U32
from bitlathe.jit.values import Index, Pointer, Value
from bitlathe.kernels.cpu.levels import Quad

_WORTH_FETCHING = 16  # bytes of scaling for a block of a panel


@dataclass(frozen=True)
class Scaling:
    """A group's scale and offset for each lane, in F32."""

    scale: Value
    offset: Value | None

    def apply(self, levels: Value) -> Value:
        if self.offset is None:
            return levels * self.scale
        return levels.builder.multiply_add(levels, self.scale, self.offset)


@dataclass(frozen=True)
class Strip:
    """Neighbouring rows of one panel, one for each lane."""

    format: WeightFormat
    lanes: int
    lines: Pointer
    records: Pointer  # of the scaling
    ramps: Value | None

    def block(self, column: Value) -> Pointer:
        """The first line of the block that starts at `column`."""
        return self.lines + column * (self.format.number.bits * LINE // BLOCK)

    def quad(self, column: Value, index: int) -> Quad:
        """For each row, that quad of the block that starts at `column`."""
        return self._quad([self._bytes(column, index, byte) for byte in self._code_bytes])

    def quads(self, column: Value) -> Quad:
        """For a strip of one row, all of the block: a quad in each lane."""
        join, indices = column.builder.join, range(QUADS)
        return self._quad(
            [join([self._bytes(column, i, byte) for i in indices]) for byte in self._code_bytes]
        )

    def fetch_scaling(self, column: Value) -> None:
        """Ask for the share of the records that one block has. Past the last column come those
        of the next panel.
        """
        record = self.format.parts * PANEL * self.format.part_dtype.itemsize
        size = self.format.record_columns
        if size and BLOCK * record >= _WORTH_FETCHING * size:
            share = self.records.view(U8) + column.to(U32) * record // size
            for line in range(0, BLOCK * record // size, LINE):
                (share + line).prefetch(level=2)

    def scaling(self, column: Value) -> Scaling:
        record, block = self._record(column), self.format.scale_block
        if block is None:
            offset = self._float(record, 1) if self.format.offset else None
            return Scaling(self._float(record, 0), offset)
        index = column.to(U32) // (self.format.group or 1) % block.groups
        integers = self._small_integers(record, index, block)
        if block.has_minifloats:
            low, high = (self._slot(record, block.first_float + half) for half in (0, 1))
            minifloat = (integers[0] << 7).to(U16).view(F16).to(F32) * 256.0
            return Scaling((low | high << SLOT_BITS).view(F32) * minifloat, None)
        first, *second = (integer.to(F32) for integer in integers)
        if block.has_zero_points:
            scale = self._float(record, block.first_float + index)
            return Scaling(scale, -scale * first)
        offset = self._float(record, block.first_float + 1) * second[0] if second else None
        return Scaling(self._float(record, block.first_float) * first, offset)

    def own_levels(self, column: Value, codes: Value) -> Value:
        """The weights for a column's I32 codes, where each group has its own codebook."""
        levels, places = self._record(column), codes * PANEL
        found = [(levels + lane + places[lane]).load() for lane in range(self.lanes)]
        return column.builder.join(found).to(F32)

    @property
    def _code_bytes(self) -> range:
        return range(ceil_div(self.format.number.bits, 8))

    def _quad(self, parts: list[Value]) -> Quad:
        low, *high = (part.view(U8) for part in parts)
        return Quad(self.format, low, high[0] if high else None, self.ramps)

    def _bytes(self, column: Value, quad: int, byte: int) -> Value:
        """That byte of a quad's four codes, in a U32 for each row."""
        block, parts = self.block(column), []
        for plane in planes(self.format.number.bits):
            if plane.low // 8 == byte:
                (line, shift), low = plane.place(quad), plane.low % 8
                # Whole lanes shift, since x86 has no byte shift; the mask drops the neighbours.
                bits = (block + line * LINE).view(U32).load(self.lanes)
                moved = bits >> shift - low if shift >= low else bits << low - shift
                parts.append(moved & (plane.mask << low) * 0x01010101)
        return reduce(or_, parts)

    def _record(self, column: Value) -> Pointer:
        size = self.format.record_columns
        record = 0 if size is None else column.to(U32) // size
        return self.records + record * (self.format.parts * PANEL)

    def _float(self, record: Pointer, part: Index) -> Value:
        place = record + part * PANEL
        if self.format.scale_dtype != POWER_OF_TWO:
            return place.view(TYPE_OF[self.format.scale_dtype]).load(self.lanes).to(F32)
        # The byte is a float32's exponent field, except that 0 means a subnormal, 2**-127.
        return place.builder.maximum(place.load(self.lanes).to(U32) << 23, 1 << 22).view(F32)

    def _small_integers(self, record: Pointer, index: Value, block: ScaleBlock) -> list[Value]:
        """Those in the field of that group of a scale block, as I32."""
        start = index * block.field_bits
        field = self._slot(record, start // SLOT_BITS)
        if SLOT_BITS % block.field_bits:  # it may run on into the next slot
            field |= self._slot(record + PANEL, start // SLOT_BITS) << SLOT_BITS
        field >>= start % SLOT_BITS
        integers = (field >> n * block.bits & (1 << block.bits) - 1 for n in range(block.integers))
        return [integer.view(I32) - block.bias for integer in integers]

    def _slot(self, record: Pointer, number: Index) -> Value:
        return (record.view(U16) + number * PANEL).load(self.lanes).to(U32)


@dataclass(frozen=True)
class PackedMatrix:
    """One matrix in panels, as generated code finds it."""

    format: WeightFormat
    start: Pointer  # U8
    rows: Value
    columns: Value

    @property
    def panels(self) -> Value:
        return ceil_div(self.rows, PANEL)

    @property
    def padded_columns(self) -> Value:
        return round_up(self.columns, BLOCK)

    @property
    def panel_bytes(self) -> Value:
        return self.padded_columns * (self.format.number.bits * LINE // BLOCK)

    def extra(self, name: str) -> Pointer:
        """The start of one of the format's extras, whose rows and columns are padded."""
        sides: Any = self.panels * PANEL, self.padded_columns
        extras, start = self.format.extras(*sides), self._scaling(self.panels).view(U8)
        return (start + extra_offset(extras, name)).view(TYPE_OF[extras[name].dtype])

    def strip(self, panel: Value, first_row: Index, lanes: int) -> Strip:
        lines = self.start + panel * self.panel_bytes + first_row * QUAD
        ramps = self.extra("ramps").load(2 * RAMPS) if self.format.codebook == "matrix" else None
        return Strip(self.format, lanes, lines, self._scaling(panel) + first_row, ramps)

    def strips(self, v: Builder, first_panel: Value, rows: int) -> list[Strip]:
        """A register's worth each. Past the last panel they repeat it, so loads stay in bounds."""
        lanes = min(v.lanes(), PANEL)
        return [
            self.strip(v.minimum(first_panel + row // PANEL, self.panels - 1), row % PANEL, lanes)
            for row in range(0, rows, lanes)
        ]

    def _scaling(self, panel: Value) -> Pointer:
        format, size = self.format, self.format.record_columns
        records = 1 if size is None else ceil_div(self.padded_columns, size)
        first = (self.start + self.panels * self.panel_bytes).view(TYPE_OF[format.part_dtype])
        return first + panel * records * (format.parts * PANEL)


class Block:
    """A strip's weights in the block that starts at `column`. Each part is decoded only once.

    With `integers`, levels are its integers, and its unit is folded into the scales.
    """

    def __init__(self, strip: Strip, column: Value, integer_range: IntegerRange | None) -> None:
        self.format, self._strip, self._column, self._integer_range = (
            strip.format,
            strip,
            column,
            integer_range,
        )
        self._quads = cache(partial(strip.quad, column))
        self._scalings = cache(lambda within: scaling_in(integer_range, strip, column + within))

    def quad(self, within: int) -> Quad:
        return self._quads(within // QUAD)

    def weights(self, within: int) -> Value:
        """Those of one column, scaled, in F32."""
        quad, step = self.quad(within), within % QUAD
        if self.format.codebook == "group":
            return self._strip.own_levels(self._column + within, quad.codes(step))
        levels = quad.floats(step) if self._integer_range is None else quad.integers(step).to(F32)
        return self._scalings(within - within % uniform_columns(self.format)).apply(levels)


def scaling_in(integer_range: IntegerRange | None, strip: Strip, column: Value) -> Scaling:
    """The scaling for the integers of a range, or without one for the levels themselves."""
    scaling = strip.scaling(column)
    return (
        scaling
        if integer_range is None
        else Scaling(scaling.scale * integer_range.unit, scaling.offset)
    )


def uniform_columns(format: WeightFormat) -> int:
    """Aligned runs of this many columns lie within one block and one group."""
    return math.gcd(BLOCK, format.group or 0)
