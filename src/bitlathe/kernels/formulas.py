"""Every elementwise formula, stated once.

A formula takes `f`, then its operands. It uses only `+ - * /`, negation, `< <= > >=`, Python floats
and the functions of `f`, so it runs on whatever has those: vectors of generated code, or Triton's.
Each operator rounds once, in the order written, and bit-exact results depend on that order.
"""

from collections.abc import Callable
from typing import Any, Protocol

Unary = Callable[[Any], Any]
Binary = Callable[[Any, Any], Any]


class Functions(Protocol):
    """As in C, but for these. Where there are several operands, all but one may be floats."""

    where: Callable[[Any, Any, Any], Any]
    equal: Binary
    maximum: Binary  # NaN if the second operand is
    minimum: Binary
    abs: Unary
    floor: Unary
    ceil: Unary
    round: Unary  # ties away from zero
    fmod: Binary
    sqrt: Unary
    pow: Binary
    exp: Unary
    expm1: Unary
    log: Unary
    log1p: Unary
    sigmoid: Unary
    tanh: Unary
    sin: Unary
    cos: Unary
    asin: Unary
    acos: Unary
    atan2: Binary
    erf: Unary
    gelu: Unary  # on CPUs only
    erfc: Unary
    erfinv: Unary
    erfcinv: Unary


Formula = Callable[..., Any]


def operand_count(formula: Formula) -> int:
    return formula.__code__.co_argcount - 1


def _h_swish(f: Functions, x: Any) -> Any:
    return x * f.minimum(6.0, f.maximum(0.0, x + 3.0)) * (1 / 6)


def _h_swish_grad(f: Functions, x: Any, y: Any) -> Any:
    return f.where(x < -3.0, 0.0, f.where(x > 3.0, y, (2.0 * x + 3.0) / 6.0 * y))


def _fast_tanh_grad(f: Functions, x: Any, y: Any) -> Any:
    square = x * x
    divisor = 3.0 + square
    return (-48.0 * square / divisor + 27.0 + square) / (divisor * 9.0) * y


def _log_sum_exp(f: Functions, x: Any, y: Any) -> Any:
    high = f.maximum(x, y)
    return high + f.log1p(f.exp(f.minimum(x, y) - high))


# The modes of `ops.elementwise` on quantized tensors.
MODES: dict[str, Formula] = {
    "relu": lambda f, x: f.maximum(0.0, x),
    "abs": lambda f, x: f.abs(x),
    "negate": lambda f, x: -x,
    "ceil": lambda f, x: f.ceil(x),
    "floor": lambda f, x: f.floor(x),
    "round": lambda f, x: f.round(x),
    "exp": lambda f, x: f.exp(x),
    "expm1": lambda f, x: f.expm1(x),
    "log": lambda f, x: f.log(x),
    "log1p": lambda f, x: f.log1p(x),
    "sin": lambda f, x: f.sin(x),
    "cos": lambda f, x: f.cos(x),
    "asin": lambda f, x: f.asin(x),
    "acos": lambda f, x: f.acos(x),
    "sigmoid": lambda f, x: f.sigmoid(x),
    "tanh": lambda f, x: f.tanh(x),
    "h_swish": _h_swish,
    "fast_tanh": lambda f, x: x * (27.0 + x * x) / (27.0 + 9.0 * x * x),
    "erf": lambda f, x: f.erf(x),
    "erfc": lambda f, x: f.erfc(x),
    "erfinv": lambda f, x: f.erfinv(x),
    "erfcinv": lambda f, x: f.erfcinv(x),
    "add": lambda f, x, y: x + y,
    "sub": lambda f, x, y: x - y,
    "mul": lambda f, x, y: x * y,
    "true_div": lambda f, x, y: x / y,
    "floor_div": lambda f, x, y: f.floor(x / y),
    "mod": lambda f, x, y: f.fmod(x, y),
    "pow": lambda f, x, y: f.pow(x, y),
    "max": lambda f, x, y: f.maximum(x, y),
    "min": lambda f, x, y: f.minimum(x, y),
    "atan2": lambda f, x, y: f.atan2(x, y),
    "log_sum_exp": _log_sum_exp,
    "lt": lambda f, x, y: f.where(x < y, 1.0, 0.0),
    "leq": lambda f, x, y: f.where(x <= y, 1.0, 0.0),
    "eq": lambda f, x, y: f.where(f.equal(x, y), 1.0, 0.0),
    "fuse_add_relu": lambda f, x, y: f.maximum(0.0, x + y),
    "fuse_add_sigmoid": lambda f, x, y: f.sigmoid(x + y),
    "fuse_add_tanh": lambda f, x, y: f.tanh(x + y),
    "fuse_add_h_swish": lambda f, x, y: _h_swish(f, x + y),
    "abs_grad": lambda f, x, y: f.where(x > 0.0, y, -y),
    "switch_gt0": lambda f, x, y: f.where(x > 0.0, y, 0.0),
    "sigmoid_grad": lambda f, x, y: x * (1.0 - x) * y,
    "tanh_grad": lambda f, x, y: (1.0 - x * x) * y,
    "fast_tanh_grad": _fast_tanh_grad,
    "h_swish_grad": _h_swish_grad,
    "fuse_mul_add3": lambda f, x, y, z: x * y + z,
    "cond_leq_mov": lambda f, x, y, z: f.where(x <= y, z, 0.0),
    "cond_lt_mov": lambda f, x, y, z: f.where(x < y, z, 0.0),
}

# With those that only conversions, epilogues and fused loops use.
FORMULAS: dict[str, Formula] = {
    **MODES,
    "identity": lambda f, x: x,
    "silu": lambda f, x: x * f.sigmoid(x),
    "gelu": lambda f, x: f.gelu(x),
    "gelu_tanh": lambda f, x: x * f.sigmoid(x * (1.5957691216057308 + 0.0713548162726 * (x * x))),
}

# The bool-valued modes, on plain tensors. They also use `~`, and their operands may be integers.
PREDICATES: dict[str, Formula] = {
    "isnan": lambda f, x: ~f.equal(x, x),
    "isinf": lambda f, x: f.equal(f.abs(x), float("inf")),
    "eq": lambda f, x, y: f.equal(x, y),
    "neq": lambda f, x, y: ~f.equal(x, y),
    "lt": lambda f, x, y: x < y,
    "leq": lambda f, x, y: x <= y,
}
