"""Pointwise operators, and those that fill, copy and join tensors."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import sympy
import torch

from bitlathe.graph.lowering.rule import (
    Rule,
    computed,
    operand,
    pointwise_loop,
    positions,
    require,
    result_of,
)
from bitlathe.graph.nodes import Call, Node
from bitlathe.graph.sizes import Size, size_of
from bitlathe.graph.views import View
from bitlathe.kernels.expressions import COMPARISONS, Expression, apply, load, where

Formula = Callable[..., Expression]
F32 = torch.float32


def _is(x: Expression, number: float) -> bool:
    return x.op == "constant" and x.detail == number


def _times(x: Expression, alpha: Expression | None) -> Expression:
    return x if alpha is None or _is(alpha, 1) else x * alpha


def _clamp(x: Expression, low: Any = None, high: Any = None) -> Expression:
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


def rsqrt(x: Expression) -> Expression:
    return 1.0 / apply("sqrt", x)


_POWERS: dict[float, Formula] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: partial(apply, "sqrt"),
    -0.5: rsqrt,
    -1: lambda x: 1.0 / x,
}


def _power(x: Expression, exponent: Expression) -> Expression:
    if exponent.op == "constant" and exponent.detail in _POWERS:
        return _POWERS[exponent.detail](x)
    return apply("pow", x, exponent)


def floor_quotient(x: Expression, y: Expression) -> Expression:
    quotient = apply("quotient", x, y)
    return quotient - (quotient * y > x).to(x.dtype)


def _softplus(x: Expression, beta: Expression, threshold: Expression) -> Expression:
    return where(x * beta > threshold, x, apply("log1p", apply("exp", x * beta)) / beta)


def _elu(x: Expression, alpha: Expression, scale: Expression, inner: Expression) -> Expression:
    return where(x > 0.0, x * scale, apply("expm1", x * inner) * (alpha * scale))


_NAMED_ALIKE = ("exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "sigmoid", "erf", "erfc")
_OF_FLOATS: dict[str, Formula] = {
    **{name: partial(apply, name) for name in (*_NAMED_ALIKE, "sqrt", "silu", "floor", "ceil")},
    "pow": _power,
    "rsqrt": rsqrt,
    "reciprocal": _POWERS[-1],
    "gelu": lambda x, kind: apply("gelu_tanh" if kind == "tanh" else "gelu", x),
    "hardswish": partial(apply, "h_swish"),
    "hardsigmoid": lambda x: _clamp(x + 3.0, 0.0, 6.0) / 6.0,
    "leaky_relu": lambda x, slope: where(x > 0.0, x, x * slope),
    "softplus": _softplus,
    "elu": _elu,
    "mish": lambda x: x * apply("tanh", apply("log1p", apply("exp", x))),
    "log2": lambda x: apply("log", x) / math.log(2),
    "log10": lambda x: apply("log", x) / math.log(10),
    "_prelu_kernel": lambda x, slope: where(x > 0.0, x, x * slope),
    "addcmul": lambda x, a, b, factor: x + _times(a, factor) * b,
}
_OF_NUMBERS: dict[str, Formula] = {
    **{name: partial(apply, name) for name in ("mul", "neg", "maximum", "minimum")},
    "abs": lambda x: x if x.dtype == torch.uint8 else apply("abs", x),
    "add": lambda x, y, alpha=None: x + _times(y, alpha),
    "sub": lambda x, y, alpha=None: x - _times(y, alpha),
    "rsub": lambda x, y, alpha=None: y - _times(x, alpha),
    "relu": lambda x: apply("relu", x) if x.dtype == F32 else _clamp(x, 0),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "hardtanh": _clamp,
    "threshold": lambda x, least, value: where(apply("le", x, least), value, x),
    "sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
}
_TESTS: dict[str, Formula] = {
    "isnan": lambda x: apply("ne", x, x),
    "isinf": lambda x: apply("eq", apply("abs", x), math.inf),
}
_OF_BITS = ("and", "or", "xor", "not")


def _arithmetic(formula: Formula, floats_only: bool, call: Call, *arguments: Any) -> list[Node]:
    out = result_of(call)
    require(out.dtype.is_floating_point or not floats_only, "its kernel is for floats")
    require(out.dtype != torch.bool, "no kernel does arithmetic on booleans")
    operands = (operand(value, out.shape, computed(out.dtype)) for value in arguments)
    return [pointwise_loop(out, formula(*operands))]


def _divide(call: Call, x: Any, y: Any, rounding: str | None = None) -> list[Node]:
    if rounding is None:
        return _arithmetic(lambda a, b: a / b, True, call, x, y)
    return _by_constant(
        floor_quotient if rounding == "floor" else partial(apply, "quotient"), call, x, y
    )


def _by_constant(formula: Formula, call: Call, x: Any, y: Any) -> list[Node]:
    """Any other divisor might be zero, which torch refuses and a processor may trap on."""
    dtype = result_of(call).dtype
    is_safe = dtype in (torch.int64, torch.int32) and type(y) is int and 0 < y < 1 << 31
    require(is_safe, "only integers are divided with rounding, by a positive constant")
    return _arithmetic(formula, False, call, x, y)


def _test(formula: Formula, call: Call, x: View) -> list[Node]:
    return [pointwise_loop(result_of(call), formula(load(x).to(F32)))]


def _bits(op: str, logical: bool, call: Call, *arguments: Any) -> list[Node]:
    out = result_of(call)
    dtype = torch.bool if logical else out.dtype
    return [pointwise_loop(out, apply(op, *(operand(x, out.shape, dtype) for x in arguments)))]


def _comparison(op: str, call: Call, *arguments: Any) -> list[Node]:
    def stand_in(x: Any) -> Any:
        if isinstance(x, View):
            return torch.empty((1,) * len(x.shape), dtype=x.dtype, device="meta")
        return 1 if isinstance(x, sympy.Expr) else x

    out, dtype = result_of(call), torch.result_type(*map(stand_in, arguments))
    operands = (operand(x, out.shape, dtype).to(computed(dtype)) for x in arguments)
    return [pointwise_loop(out, apply(op, *operands))]


def _where(call: Call, condition: View, *branches: Any) -> list[Node]:
    out = result_of(call)
    _require_representable(out.dtype, *branches)
    chosen = (operand(branch, out.shape, out.dtype) for branch in branches)
    return [pointwise_loop(out, where(operand(condition, out.shape, torch.bool), *chosen))]


def _require_representable(dtype: torch.dtype, *values: Any) -> None:
    """torch refuses to fill a tensor with a number that overflows it."""
    if dtype != torch.bool:
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        for number in (value for value in values if isinstance(value, int | float)):
            is_special = dtype.is_floating_point and not math.isfinite(number)
            require(is_special or limits.min <= number <= limits.max, "a number overflows its type")


def _copy(call: Call, source: Any) -> list[Node]:
    out = result_of(call)
    _require_representable(out.dtype, source)
    return [pointwise_loop(out, operand(source, out.shape, out.dtype))]


def _copy_argument(index: int, call: Call, *arguments: Any) -> list[Node]:
    return _copy(call, arguments[index])


def _arange(call: Call, *_: Any) -> list[Node]:
    out, bounds = result_of(call), call.args
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    if isinstance(start, float) or isinstance(step, float):
        require(out.dtype.is_floating_point, "it counts in floats")
        first, spacing = (operand(number, out.shape, F32) for number in (start, step))
        return [pointwise_loop(out, first + positions(out.shape, 0).to(F32) * spacing)]
    return _copy(call, View.counting(start, out.shape, [step]))


def _stack(call: Call, pieces: tuple[View, ...], axis: int) -> list[Node]:
    axis %= len(result_of(call).shape)
    return _cat(call, tuple(piece.inserted(axis, 1) for piece in pieces), axis)


def _cat(call: Call, pieces: tuple[View, ...], axis: int) -> list[Node]:
    out, pieces = result_of(call), tuple(piece for piece in pieces if piece.elements != 0)
    axis %= len(out.shape)
    if axis == len(out.shape) - 1 and len(pieces) == 2 and pieces[0].shape == pieces[1].shape:
        # Two halves of a row, as in a rotary embedding, are one pointwise choice.
        halves = out.split(axis, pieces[0].shape[axis])
        half = View.counting(0, (2, 1), (1, 0))
        first, second = (load(piece.inserted(axis, 2)).to(out.dtype) for piece in pieces)
        is_first = operand(half, halves.shape, torch.int64) < 1
        return [pointwise_loop(halves, where(is_first, first, second))]
    loops: list[Node] = []
    start: Size = 0
    for piece in pieces:
        loops.append(pointwise_loop(out.narrowed(axis, start, piece.shape[axis]), load(piece)))
        start = size_of(start + piece.shape[axis])
    return loops


_ZEROS = ("zero", "zeros", "zeros_like", "new_zeros")
_EMPTIES = ("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided")
_SOURCES = {  # which argument is copied
    **dict.fromkeys(("_to_copy", "clone", "scalar_tensor", "prims::convert_element_type"), 0),
    **dict.fromkeys(("copy", "fill", "full", "full_like"), 1),
    "lift_fresh_copy": 0,
    "new_full": 2,
}
RULES: dict[str, Rule] = {
    **{name: partial(_arithmetic, formula, True) for name, formula in _OF_FLOATS.items()},
    **{name: partial(_arithmetic, formula, False) for name, formula in _OF_NUMBERS.items()},
    **{f"bitwise_{op}": partial(_bits, op, False) for op in _OF_BITS},
    **{f"logical_{op}": partial(_bits, op, True) for op in _OF_BITS},
    **{op: partial(_comparison, op) for op in COMPARISONS},
    **{name: partial(_copy_argument, index) for name, index in _SOURCES.items()},
    **dict.fromkeys(_ZEROS + _EMPTIES, lambda call, *_: _copy(call, 0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda call, *_: _copy(call, 1)),
    **{name: partial(_test, formula) for name, formula in _TESTS.items()},
    "div": _divide,
    "floor_divide": lambda call, x, y: _divide(call, x, y, "floor"),
    "remainder": partial(_by_constant, lambda x, y: x - floor_quotient(x, y) * y),
    "stack": _stack,
    "where": _where,
    "masked_fill": lambda call, x, mask, value: _where(call, mask, value, x),
    "arange": _arange,
    "cat": _cat,
}
