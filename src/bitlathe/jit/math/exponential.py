"""The exponential, and the activations that stand on it.

All write `e**x` as `2**n * (1 + q)`, with an integer `n` and `q` from a short polynomial.
"""

from bitlathe.jit.math.pieces import ROUNDER, bits, clamp, polynomial, with_sign
from bitlathe.jit.types import F32, F64, I32
from bitlathe.jit.values import Value

LOG2_E = 1.4426950408889634
LN2_HIGH, LN2_LOW = 0.693145751953125, 1.4286068203094173e-06  # 15 bits: n * LN2_HIGH is exact

_EXPM1 = (0.5, 0.16666545, 0.041666403, 0.008366402, 0.0013940653)
_EXP2 = (
    1.0, 0.693147180546148, 0.24022650695555336, 0.055504109407057634, 0.009618129219216039,
    0.0013333450906540159, 0.00015403415601873615, 1.5310009563654428e-05, 1.3263472829740973e-06,
)  # fmt: skip
# `(2**r - 1) / r`, by the bits to which it gives `2**r`.
_EXP2_TO = {
    18: (0.6931242, 0.24024095, 0.0559065, 0.009583034),
    23: (0.693147, 0.24022247, 0.055507112, 0.009671293, 0.0013269403),
}


def _split(x: Value, bias: int) -> tuple[Value, Value]:
    """An I32 with `n + bias` in its low bits, and `q`."""
    v, rounder = x.builder, ROUNDER[F32] + bias
    shifted = v.multiply_add(x, LOG2_E, rounder)
    n = shifted - rounder
    rest = v.multiply_add(n, -LN2_LOW, v.multiply_add(n, -LN2_HIGH, x))
    return shifted.view(I32), v.multiply_add(rest * rest, polynomial(rest, _EXPM1), rest)


def _power_of_two(biased: Value) -> Value:
    """The float with this exponent field; zero for 0."""
    return (biased << 23).view(F32)


def exp(x: Value) -> Value:
    """Scales by `2**n` in two halves, which reaches both the subnormals and infinity.

    At -176 the halves are exactly zero, so masked scores take no slow subnormal path.
    """
    biased, q = _split(clamp(x, -176.0, 89.0), 2 * 127)
    first = _power_of_two(biased >> 1)
    second = (_power_of_two(biased).view(I32) - first.view(I32)).view(F32)
    return x.builder.multiply_add(q, first, first) * second


def quick_exp2(x: Value, precision: int, factor: float = 1.0) -> Value:
    """`2**(factor * x)` for an exponent within +-126, or NaN. `precision` is 18 or 23 bits."""
    v, rounder = x.builder, ROUNDER[F32] + 127
    shifted = v.multiply_add(x, factor, rounder)
    rest = v.multiply_add(x, factor, rounder - shifted)
    return polynomial(rest, (1.0, *_EXP2_TO[precision])) * _power_of_two(shifted.view(I32))


def moderate_expm1(x: Value) -> Value:
    """`e**x - 1` for `x` within +-87, or NaN."""
    biased, q = _split(x, 127)
    scale = _power_of_two(biased)
    return x.builder.multiply_add(scale, q, scale - 1.0)


def expm1(x: Value) -> Value:
    v = x.builder
    biased, q = _split(clamp(x, -20.0, 89.0), 126)
    half_scale = _power_of_two(biased)  # 2**128 is no float, but results that need it are
    return v.select(abs(x) < 2.0**-25, x, 2.0 * v.multiply_add(half_scale, q, half_scale - 0.5))


def sigmoid(x: Value) -> Value:
    """`1 / (1 + e**-x)`, with both terms scaled by 2**-64 so that `e**-x` does not overflow."""
    v, one = x.builder, 2.0**-64
    biased, q = _split(clamp(-x, -20.0, 133.0), 127 - 64)  # 133 makes the scale infinite
    return one / v.multiply_add(q + 1.0, _power_of_two(biased), one)


def tanh(x: Value) -> Value:
    magnitude = x.builder.minimum(10.0, abs(x))
    less_one = moderate_expm1(magnitude * -2.0)
    return with_sign(less_one / (less_one + 2.0), x)


def wide_exp2(x: Value) -> Value:
    """`2**x` in F64, good to 40 bits wherever F32 can hold it."""
    x = clamp(x, -200.0, 200.0)
    shifted = x + (ROUNDER[F64] + 1023)
    rest = x - (shifted - (ROUNDER[F64] + 1023))
    return polynomial(rest, _EXP2) * (bits(shifted) << 52).view(F64)
