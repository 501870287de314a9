"""A format's levels as small integers, which is how integer routes multiply them."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from bitlathe.formats.numbers import Float, Integer, Number

# The largest integers that a route with 16-bit and with 8-bit activations can take.
_NARROW_LIMIT, _WIDE_LIMIT = 2047, 32767
_SHORTEST_SUM = 32  # products that must fit 32 bits for integers to be worth it


@dataclass(frozen=True)
class IntegerRange:
    """A level is `unit` times an integer from `low` to `high`: exactly, or else rounded."""

    unit: float
    low: int
    high: int
    exact: bool = True

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    @property
    def span(self) -> int:
        return self.high - self.low

    def suits(self, activation_limit: int) -> bool:
        fits_16_bits = self.high <= _WIDE_LIMIT
        return fits_16_bits and self.magnitude * activation_limit * _SHORTEST_SUM < 2**31


@cache
def range_of(number: Number) -> IntegerRange | None:
    """The unit is a power of two, so floats lose only the low bits of their smallest levels."""
    if isinstance(number, Integer):
        return IntegerRange(1.0, int(number.low), int(number.high))
    if isinstance(number, Float) and number.exponent == 8:
        return None  # bfloat16 is stored unscaled, so nothing bounds the levels in use
    limit = _NARROW_LIMIT if number.bits <= 8 else _WIDE_LIMIT
    largest = max(-number.low, number.high)
    unit = 2.0 ** math.ceil(math.log2(largest / limit))
    while not np.fmod(number.ladder, 2 * unit).any():
        unit *= 2
    exact = not np.fmod(number.ladder, unit).any()
    return IntegerRange(unit, round(number.low / unit), round(number.high / unit), exact)
