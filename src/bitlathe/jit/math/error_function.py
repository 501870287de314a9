"""The error function, its complement, their inverses, and GELU."""

from math import inf

from bitlathe.jit.math.exponential import LOG2_E, moderate_expm1, quick_exp2, wide_exp2
from bitlathe.jit.math.logarithm import log
from bitlathe.jit.math.pieces import polynomial, sqrt, with_sign
from bitlathe.jit.types import F32, F64
from bitlathe.jit.values import Value

_ERF = (
    -0.12837921, -0.6366163, -0.10281658, 0.019330105, -0.00022060903, -0.0012386787,
    0.00037551898, -3.983518e-05,
)  # fmt: skip
_NORMAL_TAIL = (-1.1511219, -0.45904148, -0.053027727, 0.007823546, -0.0006893547, 2.386318e-05)
_ERFC = (
    0.28208827705877043, 0.28225806431707023, 0.24512250243688516, 0.1859164280337673,
    0.053729039034347, 0.03811475609158209, -0.026238840113039043, -0.2851100586146558,
    0.3784322211862053, -0.18988648769238384, 0.03557410171385323,
)  # fmt: skip
_ERFINV_CENTRE = (
    1.3772153, 0.24976808, -0.0019685137, -0.0016922685, 0.00021633768, 7.767486e-06,
    -5.014062e-06, 2.3109051e-07, 8.329623e-08,
)  # fmt: skip
_ERFINV_TAIL = (
    0.9599459, -0.19818337, 0.080722384, 0.56226605, -0.60450286, 6.6394305, 41.08041, -2.5227165,
    -1050.351, -63.284927, 11661.505, -10374.0, -20442.947,
)  # fmt: skip


def erf(x: Value) -> Value:
    """One polynomial serves the whole range: that of `log(erfc(x))`, which is nearly a parabola."""
    v = x.builder
    magnitude = v.minimum(4.0, abs(x))
    log_erfc = v.multiply_add(magnitude, polynomial(magnitude, _ERF), -magnitude)
    return with_sign(moderate_expm1(log_erfc), x)


def gelu(x: Value) -> Value:
    """`relu(x)` less `|x|` times the normal distribution's tail. Its error is under 3e-7."""
    v = x.builder
    magnitude = v.minimum(10.0, abs(x))
    tail = quick_exp2(polynomial(magnitude, (-1.0, *_NORMAL_TAIL)), precision=23)
    return v.multiply_add(-magnitude, tail, v.maximum(0.0, x))


def erfc(x: Value) -> Value:
    """In F64, where the square that the exponential magnifies is exact."""
    magnitude = abs(x).to(F64)
    t = 2.0 / (magnitude + 2.0)
    tail = (wide_exp2(magnitude * magnitude * -LOG2_E) * t * polynomial(t, _ERFC)).to(F32)
    return x.builder.select(x < 0.0, 2.0 - tail, tail)


def _inverse(x: Value, one_less_square: Value) -> Value:
    """Giles's variable `w = -log(1 - x**2)` makes `erfinv(x) / x` smooth."""
    v, w = x.builder, -log(one_less_square)
    centre = polynomial(w - 2.0, _ERFINV_CENTRE)
    tail = sqrt(w) * polynomial(1.0 / sqrt(w) - 0.25, _ERFINV_TAIL)
    return x * v.select(w < 4.0, centre, v.select(w < inf, tail, w))


def erfinv(x: Value) -> Value:
    return _inverse(x, (1.0 - x) * (1.0 + x))


def erfcinv(x: Value) -> Value:
    return _inverse(1.0 - x, x * (2.0 - x))
