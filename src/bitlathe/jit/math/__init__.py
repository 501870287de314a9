"""Vector math: functions from F32 values of any width to F32 values.

Each is plain vector arithmetic, with no table and no library call, and a lane's result depends on
no other lane. Infinities, NaN, signed zeros and subnormals are treated as C treats them.
`scripts/fit_polynomials.py` derives the coefficients.
"""

from bitlathe.jit.math.error_function import erf, erfc, erfcinv, erfinv, gelu
from bitlathe.jit.math.exponential import exp, expm1, sigmoid, tanh
from bitlathe.jit.math.logarithm import log, log1p, pow
from bitlathe.jit.math.pieces import sqrt
from bitlathe.jit.math.rounding import ceil, floor, fmod, round, trunc
from bitlathe.jit.math.trigonometry import acos, asin, atan2, cos, sin

__all__ = [
    "acos", "asin", "atan2", "ceil", "cos", "erf", "erfc", "erfcinv", "erfinv", "exp", "expm1",
    "floor", "fmod", "gelu", "log", "log1p", "pow", "round", "sigmoid", "sin", "sqrt", "tanh",
    "trunc",
]  # fmt: skip
