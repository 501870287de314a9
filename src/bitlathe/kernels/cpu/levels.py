"""From codes in registers to the levels that they stand for, as bytes, words or floats.

Integers only widen. Other codes of up to 4 bits go through byte shuffles, and so do wider ones
whose levels lie on 16 ramps: codebooks, and floats with few exponents. Other floats are rebuilt
by moving their fields into those of a float32.

A *ramp* is a run of evenly spaced levels. A code's top 4 bits pick the ramp and its other bits
count steps along it, so two tables of 16, the starts and the steps, give every level.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from bitlathe.formats.codebook import RAMPS, step_bits
from bitlathe.formats.integer_range import IntegerRange
from bitlathe.formats.numbers import Float
from bitlathe.formats.panels import QUAD
from bitlathe.formats.weights import WeightFormat
from bitlathe.jit.types import F32, I8, I16, I32, U8, U16, U32
from bitlathe.jit.values import Value

TABLE_BITS = 4  # what one byte shuffle can index
_SHUFFLE = 1 << TABLE_BITS  # bytes; no shuffle here crosses such a part of a register
_SIGN = 1 << 31


def has_byte_levels(format: WeightFormat) -> bool:
    """Whether `Quad.bytes` serves this format."""
    direct = format.has_integer_codes or format.number.bits <= TABLE_BITS
    return direct and format.integer_range is not None and format.integer_range.span <= 0xFF


@dataclass(frozen=True)
class Quad:
    """Four neighbouring codes in each 32-bit lane."""

    format: WeightFormat
    low: Value  # U8
    high: Value | None  # the second byte of wider codes
    ramps: Value | None  # I16, the matrix's codebook

    def bytes(self) -> Value:
        """The integers plus the zero code, as U8."""
        if self.format.has_integer_codes:
            return self.low
        (table,) = self._constant_table((self._integers + self.format.zero_code).astype("u1"))
        return self.low.builder.primitive("look_up_bytes", table, self.low)

    def words(self, pair: int) -> Value:
        """The integers for the first or second two codes of each lane, as I16."""
        if self.format.has_integer_codes:
            return self.pair(pair).view(I16) - self.format.zero_code
        if self._ramps is not None or self.format.number.bits <= TABLE_BITS:
            return self._words_from_table[pair]
        first, second = (
            self.low.builder.nearest_integer(self._minifloat(2 * pair + side, self._integer_range))
            for side in (0, 1)
        )
        return (first & 0xFFFF | second << 16).view(I16)

    def pair(self, pair: int) -> Value:
        """The first or second two codes of each lane, as U16."""
        return _paired(self.low, self.high, pair).view(U16)

    def integers(self, column: int) -> Value:
        """The integer for one code of each lane, as I32."""
        return self.words(column // 2).view(I32) << 16 * (1 - column % 2) >> 16

    def floats(self, column: int) -> Value:
        """The level of one code of each lane, as F32."""
        if self.format.has_integer_codes:
            return (self.codes(column) - self.format.zero_code).to(F32)
        if self._ramps is not None:
            return self.integers(column).to(F32) * self._integer_range.unit
        if self.format.number.bits <= TABLE_BITS:
            return self._floats_from_table[column].view(F32)
        return self._minifloat(column)

    def codes(self, column: int) -> Value:
        """One code of each lane, as I32."""
        fields, start = self._field(column)
        return (fields >> start & (0xFF if self.high is None else 0xFFFF)).view(I32)

    def _field(self, column: int) -> tuple[Value, int]:
        """U32 lanes that hold this column's code, and the bit at which it starts."""
        if self.high is None:
            return self.low.view(U32), 8 * column
        return self.pair(column // 2).view(U32), 16 * (column % 2)

    def _minifloat(self, column: int, integer_range: IntegerRange | None = None) -> Value:
        """The level; or with an integer range, a float that rounds to its integer.

        Take e4m3, whose bias is 7, and the code `0 0111 100`, which is 1.5:

            top      0 0111 100 ...             the code, moved to the top of its lane
            moved    0 00000111 100 0...        its fields, where a float32 has them
            normal   0 01111111 100 0...        the exponent plus 120, which mends the bias: 1.5

        The subnormal code `0 0000 100` comes out as 1.5 * 2**-7, with a leading 1 that it should
        not have. Doubling that and taking off the smallest normal, 2**-6, leaves the true 2**-7.
        """
        v, number, unit = (
            self.low.builder,
            self.format.number,
            integer_range.unit if integer_range else 1.0,
        )
        assert isinstance(number, Float)
        fields, start = self._field(column)
        top = (fields << 32 - number.bits - start).view(I32 if number.signed else U32)
        kept = number.magnitude_mask << 23 - number.fraction | _SIGN * number.signed
        moved = (top >> 9 - number.signed - number.exponent).view(U32) & kept
        if number.exponent == 8:
            return moved.view(F32)
        # This reads exponent 0 as one more normal binade, which keeps clear of float32's own
        # subnormals: some processors take a hundred times longer over those.
        smallest = number.smallest_normal / unit
        normal = (moved + _bits(smallest / 2)).view(F32)
        if integer_range and smallest <= 0.5:
            return normal
        below = (moved & _SIGN | _bits(smallest)).view(F32)
        subnormal = v.multiply_add(normal, 2.0, -below)  # the smaller one only at exponent 0
        return v.minimum(normal.view(U32), subnormal.view(U32)).view(F32)

    @property
    def _integer_range(self) -> IntegerRange:
        assert self.format.integer_range is not None
        return self.format.integer_range

    @property
    def _integers(self) -> NDArray[np.float32]:
        return (self.format.grid.levels / np.float32(self._integer_range.unit)).round()

    @cached_property
    def _own_ramps(self) -> NDArray[np.int64] | None:
        """The starts and the steps, if the number's own levels lie on ramps."""
        number = self.format.number
        if (
            self.ramps is not None
            or not TABLE_BITS < number.bits <= 8
            or not self._integer_range.exact
        ):
            return None
        runs = self._integers.reshape(RAMPS, -1)
        if np.diff(runs, n=2).any() or np.isnan(runs).any():
            return None
        return np.stack([runs[:, 0], runs[:, 1] - runs[:, 0]]).astype(np.int64)

    @cached_property
    def _ramps(self) -> Value | None:
        """The codebook's, or else the number's own."""
        if self._own_ramps is None:
            return self.ramps
        return self.low.builder.constant(self._own_ramps.flatten().tolist(), I16)

    def _words_as_products(self) -> list[Value] | None:
        """A float is its significand times a signed power of two. Where both fit a byte, one byte
        product makes the word, in two thirds of the instructions that a general ramp takes.

        The ramp 8, 10, 12, 14 is (4, 5, 6, 7) times 2. If it is ramp 3, its codes are 12 to 15, so
        one table holds the lift from code to significand, -8, and another the power, 2.
        """
        v, fine = self.low.builder, step_bits(self.format.number.bits)
        if self._own_ramps is None or self.low.lanes != v.lanes(U8):
            return None
        starts, steps = self._own_ramps
        firsts, remainders = np.divmod(starts, steps)
        small = abs(steps).max() < 128 and 0 <= firsts.min() <= firsts.max() <= 128 - (1 << fine)
        if remainders.any() or not small:
            return None
        # Each word then has a code of the first pair in its low byte, and one of the second above.
        codes = self.low.shuffle(
            at + i for at in range(0, self.low.lanes, QUAD) for i in (0, 2, 1, 3)
        )
        ramp = (codes.view(U32) >> fine & 0x0F0F0F0F).view(U8)
        lifts, powers = (
            v.primitive("look_up_bytes", *self._constant_table(table.astype("u1")), ramp)
            for table in (firsts - (np.arange(RAMPS) << fine), steps)
        )
        significands, zeros = (codes + lifts).view(U16), v.constant(0, I16, v.lanes(I16))
        return [
            v.primitive("dot2_bytes", zeros, (significands & mask).view(U8), powers.view(I8))
            for mask in (0x00FF, 0xFF00)
        ]

    @cached_property
    def _words_from_table(self) -> list[Value]:
        if self._ramps is None:
            table = self._constant_table(self._integers.astype("<i2"))
            return [words.view(I16) for words in _look_up(table, self.low)]
        if products := self._words_as_products():
            return products
        starts, steps = (
            [half.shuffle(range(byte, 2 * RAMPS, 2)) for byte in (0, 1)]
            for half in self._ramps.view(U8).split(2 * RAMPS)
        )
        fine = step_bits(self.format.number.bits)
        ramp = (self.low.view(U32) >> fine & 0x0F0F0F0F).view(U8) if fine else self.low
        words = [start.view(I16) for start in _look_up(starts, ramp)]
        if fine:
            for pair, step in enumerate(_look_up(steps, ramp)):
                counts = _paired(self.low & (1 << fine) - 1, None, pair)
                words[pair] += step.view(I16) * counts.view(I16)
        return words

    @cached_property
    def _floats_from_table(self) -> list[Value]:
        return _look_up(self._constant_table(self.format.grid.levels.astype("<f4")), self.low)

    def _constant_table(self, entries: NDArray[np.generic]) -> list[Value]:
        """One vector for each byte of an entry."""
        planes = np.resize(entries, _SHUFFLE).view("u1").reshape(_SHUFFLE, -1).T
        return [self.low.builder.constant(plane.tolist(), U8) for plane in planes]


def _bits(number: float) -> int:
    return int(np.float32(number).view(np.uint32))


def _paired(low: Value, high: Value | None, pair: int) -> Value:
    """Two of each lane's bytes as 16-bit numbers, whose upper halves are from `high` or zero."""
    count = low.lanes
    firsts = range(2 * pair, count, QUAD)
    picks = (at + side * count for first in firsts for at in (first, first + 1) for side in (0, 1))
    return low.shuffle(picks, low.builder.constant(0, U8, count) if high is None else high)


def _look_up(table: Sequence[Value], indices: Value) -> list[Value]:
    """Entries of 2 or 4 bytes for a quad's indices. The nth result has each lane's nth share.

    A shuffle finds only one byte of each entry, so there is one for each byte, and the results are
    interleaved. With entries of 2 bytes, and lanes a to d:

        indices   a0 a1 a2 a3 b0 b1 b2 b3 c0 c1 c2 c3 d0 d1 d2 d3
        sorted    a0 a1 b0 b1 c0 c1 d0 d1 a2 a3 b2 b3 c2 c3 d2 d3

    Interleaving the first halves then gives lane a the entries for a0 and a1, and so on, and the
    second halves give it those for a2 and a3.
    """
    v, share = indices.builder, QUAD // len(table)
    # Sorted by share first, so that plain interleaving puts every entry back in its own lane.
    order = sorted(range(indices.lanes), key=lambda at: (at // _SHUFFLE, at % QUAD // share))
    indices = indices.shuffle(order)
    found = [v.primitive("look_up_bytes", plane, indices) for plane in table]
    if len(found) == 2:
        return _interleaved(*found)
    lows, highs = _interleaved(*found[:2]), _interleaved(*found[2:])
    halves = zip(lows, highs, strict=True)
    return [part for low, high in halves for part in _interleaved(low.view(U16), high.view(U16))]


def _interleaved(a: Value, b: Value) -> list[Value]:
    """The first halves of each 16 bytes, element by element, and then the second halves."""
    run = _SHUFFLE // a.type.size
    halves = ([at for at in range(a.lanes) if 2 * at // run % 2 == half] for half in (0, 1))
    return [a.shuffle((at + side for at in half for side in (0, a.lanes)), b) for half in halves]
