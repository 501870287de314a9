"""Looking up a name that a user typed."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import TypeVar

T = TypeVar("T")


def look_up(kind: str, name: object, table: Mapping[str, T], *, listing: str = "") -> T:
    """Return `table[name]`, or raise a ValueError that offers the nearest and the valid names.

    `listing` stands in for the valid names where there are too many to print.
    """
    if isinstance(name, str) and name in table:
        return table[name]
    nearest = get_close_matches(str(name).lower(), table, n=1)
    hint = f" (did you mean {nearest[0]!r}?)" if nearest else ""
    raise ValueError(f"unknown {kind} {name!r}{hint}; choose from {listing or ', '.join(table)}")


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
