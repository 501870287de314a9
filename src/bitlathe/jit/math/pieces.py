"""What the math functions are made of. Each piece takes F32 or F64."""

from collections.abc import Sequence

from bitlathe.jit.types import F32, F64, I32, I64
from bitlathe.jit.values import Operand, Value

FRACTION_BITS = {F32: 23, F64: 52}
# Adding this to a much smaller float rounds it to an integer, which the sum's low bits then hold.
ROUNDER = {type: 1.5 * 2.0**width for type, width in FRACTION_BITS.items()}


def bits(x: Value) -> Value:
    return x.view(I32 if x.type == F32 else I64)


def is_negative(x: Value) -> Value:
    """By the sign bit, so also for -0.0."""
    return bits(x) < 0


def with_sign(magnitude: Operand, sign: Value) -> Value:
    v = sign.builder
    return v.intrinsic("copysign", *v.alike(magnitude, sign))


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    """NaN stays NaN."""
    return x.builder.minimum(high, x.builder.maximum(low, x))


def sqrt(x: Value) -> Value:
    return x.builder.intrinsic("sqrt", x)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule. The lowest power comes first."""
    total = x.builder.constant(coefficients[-1], x.type, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        total = x.builder.multiply_add(total, x, coefficient)
    return total


def odd_series(x: Value, square: Value, coefficients: Sequence[float]) -> Value:
    """`x + x**3 * P(x**2)`. The largest term goes in last and unrounded."""
    return x.builder.multiply_add(x * square, polynomial(square, coefficients), x)
