"""Parts of messages about a model's weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


def first_and_more(names: Sequence[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if names[1:] else names[0]


@contextmanager
def trying_to(action: str, name: str) -> Iterator[None]:
    """Name the weight in a ValueError from code that sees only its numbers."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot {action} {name}: {error}") from None
