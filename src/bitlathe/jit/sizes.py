"""Arithmetic on sizes, whether Python knows them or only the generated code will."""

from typing import TypeVar, overload

from bitlathe.jit.values import Index, Value

CACHE_LINE = 64  # bytes

Size = TypeVar("Size", int, Value)


@overload
def ceil_div(amount: int, unit: int) -> int: ...
@overload
def ceil_div(amount: Value, unit: Index) -> Value: ...
def ceil_div(amount: Index, unit: Index) -> Index:
    """Neither may be negative."""
    return (amount + (unit - 1)) // unit  # type: ignore[operator]


def round_up(amount: Size, power_of_two: int) -> Size:
    return (amount + (power_of_two - 1)) & -power_of_two
