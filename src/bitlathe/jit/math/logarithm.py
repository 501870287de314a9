"""Logarithms, and powers through them."""

from math import inf, nan

from bitlathe.jit.math.exponential import LN2_HIGH, LN2_LOW, wide_exp2
from bitlathe.jit.math.pieces import polynomial, with_sign
from bitlathe.jit.math.rounding import floor
from bitlathe.jit.types import F32, F64, I32
from bitlathe.jit.values import Value

_SQRT_HALF_BITS = 0x3F3504F3
_LOG1P = (
    -0.49999988, 0.33333322, -0.25001547, 0.20002459, -0.16610755, 0.14171009, -0.13216098,
    0.12969819, -0.077732965,
)  # fmt: skip
_LOG2 = (
    2.885390081777848, 0.9617966941156173, 0.5770779417032451, 0.4122093220107098,
    0.31990269949902117, 0.28294509136915696,
)  # fmt: skip


def _split_normal(x: Value) -> tuple[Value, Value]:
    """`n` and `m`, with `x = 2**n * m` and `m` between the roots of 1/2 and 2."""
    n = (x.view(I32) - _SQRT_HALF_BITS) >> 23
    return n.to(F32), (x.view(I32) - (n << 23)).view(F32)


def _split(x: Value) -> tuple[Value, Value]:
    v, subnormal = x.builder, x < 2.0**-126
    n, m = _split_normal(v.select(subnormal, x * 2.0**23, x))
    return v.select(subnormal, n - 23.0, n), m


def _log_of_split(n: Value, m: Value, correction: Value | None = None) -> Value:
    v, f = n.builder, m - 1.0
    low = n * LN2_LOW if correction is None else v.multiply_add(n, LN2_LOW, correction)
    return v.multiply_add(n, LN2_HIGH, v.multiply_add(f * f, polynomial(f, _LOG1P), low) + f)


def _with_edges(x: Value, logarithm: Value) -> Value:
    """`logarithm` where `x` is positive and finite, and elsewhere what any logarithm gives."""
    v = x.builder
    edge = v.select(x.equals(0.0), -inf, v.select(x < 0.0, nan, x))
    return v.select((x > 0.0) & (x < inf), logarithm, edge)


def log(x: Value) -> Value:
    return _with_edges(x, _log_of_split(*_split(x)))


def log1p(x: Value) -> Value:
    v, total = x.builder, x + 1.0
    lost = (x - (total - 1.0)) / total  # what rounding the sum took from its logarithm
    logarithm = _with_edges(total, _log_of_split(*_split_normal(total), lost))
    return v.select(total.equals(1.0), x, logarithm)


def pow(x: Value, y: Value) -> Value:
    """C's `powf`. It works in F64, so a power that F32 can hold comes out exactly."""
    v = x.builder
    x, y = v.alike(x, y)
    base = abs(x)
    n, m = _split(base)
    ratio = (m.to(F64) - 1.0) / (m.to(F64) + 1.0)
    log2 = v.multiply_add(ratio, polynomial(ratio * ratio, _LOG2), _with_edges(base, n).to(F64))
    is_one = y.equals(0.0) | (base.equals(1.0) & (x.equals(1.0) | y.equals(y)))
    power = v.select(is_one, 1.0, wide_exp2(log2 * y.to(F64)).to(F32))
    is_whole = floor(y).equals(y)
    is_odd = is_whole & (floor(y * 0.5) * 2.0).differs(y)
    signed = v.select(is_odd, with_sign(power, x), power)
    return v.select((x < 0.0) & (base < inf) & ~is_whole, nan, signed)
