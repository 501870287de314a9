"""The circular functions and their inverses."""

from math import inf, nan, pi

from bitlathe.jit.math.pieces import (
    ROUNDER,
    bits,
    is_negative,
    odd_series,
    polynomial,
    sqrt,
    with_sign,
)
from bitlathe.jit.types import F32, F64, I32, I64
from bitlathe.jit.values import Value

_SIN = (-0.16666655, 0.008332188, -0.00019517995)
_COS = (1.0, -0.5, 0.041666646, -0.0013887301, 2.4430661e-05)
_ASIN = (0.16666754, 0.07495253, 0.045475908, 0.024152856, 0.042210404)
_ATAN = (
    -0.33333167, 0.19994147, -0.14214285, 0.106792234, -0.07581159, 0.04356019, -0.016585175,
    0.0029755686,
)  # fmt: skip

_HALF_PI_LOW = -4.371139e-08  # what F32's pi / 2 lacks
_TWO_OVER_PI = 0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041FE  # its first 200 bits
_TWO_OVER_PI_PIECES = [
    (_TWO_OVER_PI >> 200 - end) % (1 << 25) * 2.0**-end for end in range(25, 201, 25)
]


def _quarter_turns(angle: Value) -> tuple[Value, Value]:
    """The nearest count of quarter turns (right modulo 4), and the angle that is left.

    Payne and Hanek's reduction: an F32 times 25 bits of 2 / pi is exact in F64, so whole turns drop
    out piece by piece with no rounding, however large the angle is.
    """
    v, wide = angle.builder, angle.to(F64)
    count, rest = v.constant(0, I64, angle.lanes), v.constant(0.0, F64, angle.lanes)
    for piece in _TWO_OVER_PI_PIECES:
        turns = wide * piece
        if piece * 2.0**128 > 2.0**51:  # too large to round; with 49 bits, a multiple of 4
            turns = v.select(turns < 2.0**51, turns, 0.0)
        rest += turns
        if piece * 2.0**128 > 2.0**-20:
            shifted = rest + ROUNDER[F64]
            count, rest = count + bits(shifted), rest - (shifted - ROUNDER[F64])
    return count.to(I32), v.select(angle < inf, (rest * (pi / 2)).to(F32), nan)


def _sine(quarter_turns: Value, rest: Value) -> Value:
    square, is_even = rest * rest, (quarter_turns & 1).equals(0)
    value = rest.builder.select(is_even, odd_series(rest, square, _SIN), polynomial(square, _COS))
    return _flip_sign(value, quarter_turns << 30)


def _flip_sign(x: Value, top_bit: Value) -> Value:
    return (bits(x) ^ top_bit & 1 << 31).view(F32)


def sin(x: Value) -> Value:
    return _flip_sign(_sine(*_quarter_turns(abs(x))), bits(x))


def cos(x: Value) -> Value:
    quarter_turns, rest = _quarter_turns(abs(x))
    return _sine(quarter_turns + 1, rest)


def _small_arc(x: Value) -> tuple[Value, Value]:
    """Whether `|x|` is at most 1/2; then `asin |x|`, and otherwise `acos |x| / 2`."""
    v, magnitude = x.builder, abs(x)
    is_small = magnitude <= 0.5
    square = v.select(is_small, x * x, (1.0 - magnitude) * 0.5)
    return is_small, odd_series(v.select(is_small, magnitude, sqrt(square)), square, _ASIN)


def _complement(angle: Value, right_angles: int = 1) -> Value:
    return right_angles * pi / 2 - (angle - right_angles * _HALF_PI_LOW)


def asin(x: Value) -> Value:
    is_small, arc = _small_arc(x)
    return with_sign(x.builder.select(is_small, arc, _complement(2.0 * arc)), x)


def acos(x: Value) -> Value:
    v = x.builder
    is_small, arc = _small_arc(x)
    near_an_end = v.select(x < 0.0, _complement(2.0 * arc, 2), 2.0 * arc)
    return v.select(is_small, _complement(with_sign(arc, x)), near_an_end)


def atan2(ordinate: Value, abscissa: Value) -> Value:
    v = ordinate.builder
    ordinate, abscissa = v.alike(ordinate, abscissa)
    rise, run = abs(ordinate), abs(abscissa)
    is_steep = rise > run
    slope = v.select(is_steep, run, rise) / v.select(is_steep, rise, run)
    slope = v.select(rise.equals(run), (rise > 0.0).to(F32), slope)  # 0 / 0 and inf / inf
    angle = odd_series(slope, slope * slope, _ATAN)
    flat = v.select(is_negative(abscissa), _complement(angle, 2), angle)
    return with_sign(v.select(is_steep, _complement(with_sign(angle, abscissa)), flat), ordinate)
