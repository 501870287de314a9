"""The elementwise modes in plain PyTorch. As the oracle, it shares no formula with the kernels.

Every step is rounded to F32. Library functions are taken in F64 and rounded once.
"""

from collections.abc import Callable, Sequence
from math import sqrt

import torch
from torch import Tensor, where

from bitlathe.formats.qtypes import Grid
from bitlathe.kernels.problems.elementwise import (
    ElementwiseCall,
    ElementwiseKernel,
    ElementwiseProblem,
    Grids,
    Layout,
    Shape,
)

Function = Callable[..., Tensor]


def _in_f64(function: Function) -> Function:
    return lambda *operands: function(*(operand.double() for operand in operands)).float()


def _divide(x: Tensor, divisor: float) -> Tensor:
    """By a tensor: on a GPU, torch turns division by a number into a multiplication."""
    return x / x.new_full((), divisor)


def _round_away(x: Tensor) -> Tensor:
    whole = x.trunc()
    return where((x - whole).abs() >= 0.5, whole + x.sign(), whole)


def _h_swish(x: Tensor) -> Tensor:
    return (x * (x + 3).clamp(0, 6)) * (1 / 6)


def _h_swish_grad(x: Tensor, y: Tensor) -> Tensor:
    return where(x < -3, 0, where(x > 3, y, _divide(2 * x + 3, 6) * y))


def _fast_tanh_grad(x: Tensor, y: Tensor) -> Tensor:
    p = x * x
    d = 3 + p
    return ((((-48 * p) / d + 27) + p) / (d * 9)) * y


def _log_sum_exp(x: Tensor, y: Tensor) -> Tensor:
    low, high = torch.minimum(x, y), torch.maximum(x, y)
    return high + _LIBRARY["log1p"](_LIBRARY["exp"](low - high))


def _sigmoid(x: Tensor) -> Tensor:
    return (_LIBRARY["exp"](-x) + 1).reciprocal()


_NAMES = "exp expm1 log log1p sin cos asin acos tanh erf erfc erfinv pow atan2"
_LIBRARY = {name: _in_f64(getattr(torch, name)) for name in _NAMES.split()}

_QUANTIZED: dict[str, Function] = {
    **_LIBRARY,
    "identity": lambda x: x,
    "relu": torch.relu,
    "abs": torch.abs,
    "negate": torch.neg,
    "ceil": torch.ceil,
    "floor": torch.floor,
    "round": _round_away,
    "sigmoid": _sigmoid,
    "h_swish": _h_swish,
    "fast_tanh": lambda x: (x * (27 + x * x)) / (27 + (9 * x) * x),
    "erfcinv": _in_f64(lambda x: torch.special.ndtri(x / 2) / -sqrt(2)),
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "true_div": torch.div,
    "floor_div": lambda x, y: (x / y).floor(),
    "mod": _in_f64(torch.fmod),
    "max": torch.maximum,
    "min": torch.minimum,
    "log_sum_exp": _log_sum_exp,
    "lt": lambda x, y: (x < y).float(),
    "leq": lambda x, y: (x <= y).float(),
    "eq": lambda x, y: (x == y).float(),
    "fuse_add_relu": lambda x, y: (x + y).relu(),
    "fuse_add_sigmoid": lambda x, y: _sigmoid(x + y),
    "fuse_add_tanh": lambda x, y: _LIBRARY["tanh"](x + y),
    "fuse_add_h_swish": lambda x, y: _h_swish(x + y),
    "abs_grad": lambda x, y: where(x > 0, y, -y),
    "switch_gt0": lambda x, y: where(x > 0, y, 0),
    "sigmoid_grad": lambda x, y: (x * (1 - x)) * y,
    "tanh_grad": lambda x, y: (1 - x * x) * y,
    "fast_tanh_grad": _fast_tanh_grad,
    "h_swish_grad": _h_swish_grad,
    "fuse_mul_add3": lambda x, y, z: x * y + z,
    "cond_leq_mov": lambda x, y, z: where(x <= y, z, 0),
    "cond_lt_mov": lambda x, y, z: where(x < y, z, 0),
}
_BOOL_VALUED: dict[str, Function] = {
    "isnan": torch.isnan,
    "isinf": torch.isinf,
    "eq": torch.eq,
    "neq": torch.ne,
    "lt": torch.lt,
    "leq": torch.le,
}


def decode(codes: Tensor, grid: Grid) -> Tensor:
    """Unpacked codes to F32."""
    return (codes.int() - grid.zero_point).float() * grid.scale


def encode(values: Tensor, grid: Grid) -> Tensor:
    """F32 to unpacked codes."""
    type = grid.codes
    codes = _round_away(_divide(values, grid.scale)) + grid.zero_point
    return codes.nan_to_num(nan=type.lowest).clamp(type.lowest, type.highest).to(type.dtype)


def _values(stored: Tensor, shape: Shape, grid: Grid | None) -> Tensor:
    if grid is None:
        return stored.detach().float()
    return decode(grid.codes.unpack(stored, shape), grid)


def evaluate(mode: str, shapes: Sequence[Shape], inputs: Sequence[Tensor], grids: Grids) -> Tensor:
    """The result as it is stored, or in F32 if that is plain floats."""
    if not grids:
        return _BOOL_VALUED[mode](*inputs)
    result, grid = _QUANTIZED[mode](*map(_values, inputs, shapes, grids[:-1])), grids[-1]
    return result if grid is None else grid.codes.pack(encode(result, grid))


def build(problem: ElementwiseProblem) -> ElementwiseKernel:
    def prepare(layouts: Sequence[Layout], _: Shape) -> ElementwiseCall:
        def call(inputs: Sequence[Tensor], out: Tensor, grids: Grids) -> None:
            out.copy_(evaluate(problem.mode, [x.shape for x in layouts], inputs, grids))

        return call

    return prepare
