"""Sizes: integers, or expressions in the sizes that may change from call to call."""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from math import prod
from typing import Any, TypeAlias

import sympy
import torch

from bitlathe.compat.dynamo import FloorDiv, Max, PythonPrinter

Size: TypeAlias = Any  # int or sympy.Expr; expanded, so that equal sizes compare equal
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
THREADS = sympy.Symbol("threads", integer=True, positive=True)
# In a chain that runs in bands: the first unit of a band, and how many it has.
FIRST = sympy.Symbol("first", integer=True, nonnegative=True)
COUNT = sympy.Symbol("count", integer=True, positive=True)


def size_of(value: Any) -> Size:
    if isinstance(value, torch.SymInt):
        value = value.node.expr
    return value if isinstance(value, int) else _expanded(value)


def stride_of(value: Any) -> Size:
    """torch counts an empty axis as one element, which would hide that a tensor is dense."""
    stride = size_of(value)
    return stride if isinstance(stride, int) else _without_maxima(stride)


@lru_cache(maxsize=4096)
def _without_maxima(stride: sympy.Expr) -> Size:
    def is_clamp(x: Any) -> bool:
        return isinstance(x, Max | sympy.Max) and len(x.args) == 2 and x.args[0] == 1

    return _expanded(stride.replace(is_clamp, lambda x: x.args[1]))


@lru_cache(maxsize=4096)
def _expanded(expression: sympy.Expr) -> Size:
    expression = sympy.expand(expression)
    return int(expression) if expression.is_Integer else expression


def product(sizes: Iterable[Size]) -> Size:
    return size_of(prod(sizes))


@lru_cache(maxsize=4096)
def quotient(size: Size, unit: Size) -> Size:
    """None unless it is certain to be whole."""
    if isinstance(size, int) and isinstance(unit, int):
        return None if size % unit else size // unit
    ratio = sympy.cancel(sympy.sympify(size) / unit)
    return size_of(ratio) if ratio.is_integer else None


def rounded_up(size: Size, unit: int) -> Size:
    if isinstance(size, int):
        return -(-size // unit) * unit
    return size if quotient(size, unit) is not None else FloorDiv(size + unit - 1, unit) * unit


def at_most(size: Size, limit: int) -> bool | None:
    """None if that depends on the call."""
    return size <= limit if isinstance(size, int) else None


def evaluator(values: Any, symbols: Mapping[sympy.Symbol, int]) -> Callable[[Any, int], Any]:
    """A function from a call's arguments and thread count to `values`, which are nested tuples.

    `symbols` tells which argument each symbol is.
    """
    printer, used = PythonPrinter(), set[sympy.Symbol]()

    @lru_cache(maxsize=None, typed=True)
    def spelled(value: Any) -> str:
        if isinstance(value, tuple):
            return f"({''.join(f'{spelled(item)}, ' for item in value)})"
        if isinstance(value, sympy.Basic):
            used.update(value.free_symbols - {THREADS})
            return str(printer.doprint(value))
        return repr(value)

    result = spelled(values)
    lines = ["import math, torch", "def evaluate(arguments, threads):"]
    lines += [f"    {symbol} = arguments[{symbols[symbol]}]" for symbol in used]
    namespace: dict[str, Any] = {}
    exec("\n".join([*lines, f"    return {result}"]), namespace)
    return namespace["evaluate"]  # type: ignore[no-any-return]
