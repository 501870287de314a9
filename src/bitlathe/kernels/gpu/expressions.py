"""A formula of `kernels/formulas.py` as a Triton function, written by running it on symbols."""

import linecache
from collections.abc import Callable
from functools import cache
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

from bitlathe.kernels.formulas import Formula, operand_count

# Any other function has its own name in libdevice, NVIDIA's math library.
_FUNCTIONS = {
    "where": "tl.where({}, {}, {})",
    "equal": "{} == {}",
    "maximum": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
    "abs": "tl.abs({})",
    "floor": "tl.floor({})",
    "ceil": "tl.ceil({})",
    "sqrt": "tl.sqrt_rn({})",
}


def _operator(template: str) -> Callable[..., "_Symbol"]:
    return lambda self, *others: self.body.assign(template, self, *others)


class _Symbol:
    def __init__(self, body: "_Body", name: str) -> None:
        self.body, self.name = body, name

    __add__ = __radd__ = _operator("{} + {}")
    __mul__ = __rmul__ = _operator("{} * {}")
    __sub__, __rsub__ = _operator("{} - {}"), _operator("{1} - {0}")
    # Triton's `/` is approximate, and its `-x` is `0 - x`, which loses the sign of a zero.
    __truediv__, __rtruediv__ = _operator("tl.div_rn({}, {})"), _operator("tl.div_rn({1}, {0})")
    __neg__, __invert__ = _operator("{} * -1.0"), _operator("{} == 0")
    __lt__, __le__ = _operator("{} < {}"), _operator("{} <= {}")
    __gt__, __ge__ = _operator("{} > {}"), _operator("{} >= {}")


class _Body:
    """The `Functions` of a formula. Each call adds a line."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def assign(self, template: str, *operands: _Symbol | float) -> _Symbol:
        result = _Symbol(self, f"t{len(self.lines)}")
        self.lines.append(f"{result.name} = {template.format(*map(_spelled, operands))}")
        return result

    def sigmoid(self, x: Any) -> Any:
        return 1.0 / (self.exp(-x) + 1.0)

    def __getattr__(self, name: str) -> Callable[..., _Symbol]:
        def call(*operands: _Symbol | float) -> _Symbol:
            slots = ", ".join(["{}"] * len(operands))
            return self.assign(_FUNCTIONS.get(name, f"libdevice.{name}({slots})"), *operands)

        return call


def _spelled(operand: _Symbol | float) -> str:
    if isinstance(operand, _Symbol):
        return operand.name
    return f"tl.full(x.shape, float('{operand!r}'), tl.float32)"


def source_of(formula: Formula) -> str:
    """A function of `x`, `y` and `z`, whichever of them the formula takes."""
    body = _Body()
    result = formula(body, *(_Symbol(body, name) for name in "xyz"[: operand_count(formula)]))
    return "\n    ".join(["def formula(x, y, z):", *body.lines, f"return {result.name}\n"])


@cache
def function_of(formula: Formula) -> Any:
    source = source_of(formula)
    name = f"<bitlathe formula {id(formula)}>"
    linecache.cache[name] = (len(source), None, source.splitlines(True), name)  # Triton reads it
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, "libdevice": libdevice}
    exec(compile(source, name, "exec"), scope)
    return triton.jit(scope["formula"])
