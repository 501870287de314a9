"""Arithmetic on sizes, whether Python knows them or only the generated code will."""

from typing import overload

from bitlathe.jit.values import Index, Value


@overload
def ceil_div(amount: int, unit: int) -> int: ...
@overload
def ceil_div(amount: Value, unit: Index) -> Value: ...
def ceil_div(amount: Index, unit: Index) -> Index:
    """Neither may be negative."""
    return (amount + (unit - 1)) // unit  # type: ignore[operator]
