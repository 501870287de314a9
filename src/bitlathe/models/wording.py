"""Parts of messages about a model's weights."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_MOST_IN_FULL = 16


def first_and_more(names: Sequence[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if names[1:] else names[0]


def listed(names: Sequence[str]) -> str:
    """All of them. Of many, those that differ only in a layer's number become one with a `*`."""
    if len(names) > _MOST_IN_FULL:
        names = list(dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in names))
    return ", ".join(names)


@contextmanager
def trying_to(action: str, name: str) -> Iterator[None]:
    """Name the weight in a ValueError from code that sees only its numbers."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot {action} {name}: {error}") from None
