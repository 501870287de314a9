"""Exact functions. LLVM's own would be scalar library calls on SSE2."""

from bitlathe.jit.math.pieces import FRACTION_BITS, bits, with_sign
from bitlathe.jit.types import BOOL, F32, F64
from bitlathe.jit.values import Value

JUST_UNDER_HALF = 0.5 - 2.0**-25  # adding a whole half would carry 0.49999997 up to 1


def _nearest(x: Value) -> Value:
    """Ties to even. From `whole` up, floats have no fraction."""
    magnitude, whole = abs(x), 2.0 ** FRACTION_BITS[x.type]
    return with_sign(x.builder.select(magnitude < whole, magnitude + whole - whole, magnitude), x)


def floor(x: Value) -> Value:
    nearest = _nearest(x)
    return x.builder.select(nearest > x, nearest - 1.0, nearest)


def ceil(x: Value) -> Value:
    return -floor(-x)


def trunc(x: Value) -> Value:
    return with_sign(floor(abs(x)), x)


def round(x: Value) -> Value:
    """Ties away from zero."""
    return with_sign(floor(abs(x) + JUST_UNDER_HALF), x)


def fmod(x: Value, y: Value) -> Value:
    """The remainder with the sign of `x`, by long division in F64.

    A step keeps 28 bits of the quotient, so their product with the divisor's 24 is exact. Only
    quotients above 2**28 need a second step.
    """
    v = x.builder
    x, y = v.alike(x, y)
    divisor = v.minimum(2.0**128, abs(y).to(F64))  # finite, so that 0 times it is 0

    def step(rest: Value) -> Value:
        return rest - floor((bits(rest / divisor) & -(1 << 25)).view(F64)) * divisor

    rest = v.variable(step(abs(x).to(F64)))
    with v.repeat(lambda: _any(rest.value >= divisor)):
        rest.value = step(rest.value)
    return with_sign(rest.value.to(F32), x)


def _any(mask: Value) -> Value:
    if mask.lanes == 1:
        return mask
    return mask.builder.call(f"llvm.vector.reduce.or.{BOOL.mangled(mask.lanes)}", BOOL, 1, mask)
