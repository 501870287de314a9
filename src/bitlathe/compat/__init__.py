"""The private names of other libraries, gathered in one module for each library.

Any release of a library may drop such a name. So each is looked up here, beside a way round that
uses only the library's public interface. The way round may be slower, but gives the same answers.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pkgutil import resolve_name
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def find(path: str) -> Any:
    """What `"package.module:name.attribute"` names, or None if the library no longer has it."""
    try:
        return resolve_name(path)
    except (ImportError, AttributeError):
        return None


def private(path: str, way_round: Function) -> Function:
    """The function that `path` names, or else `way_round`."""
    return cast(Function, find(path) or in_place_of(path, way_round))


def in_place_of(path: str, way_round: Function) -> Function:
    """`way_round`, warning when it is first called: merely importing bitlathe stays quiet."""

    def call(*args: Any, **kwargs: Any) -> Any:
        warn_of_missing(path)
        return way_round(*args, **kwargs)

    return cast(Function, call)


@contextmanager
def replaced_in_this_thread(path: str, ours: Callable[..., Any], otherwise: str) -> Iterator[None]:
    """Calls of `"module:function"` go to `ours`, unless another thread makes them."""
    (module, _, name), theirs, thread = path.partition(":"), find(path), threading.get_ident()
    if theirs is None:
        warn_of_missing(path, otherwise)
        yield
        return

    def call(*args: Any, **kwargs: Any) -> Any:
        return (ours if threading.get_ident() == thread else theirs)(*args, **kwargs)

    setattr(find(module), name, call)
    try:
        yield
    finally:
        setattr(find(module), name, theirs)


@cache
def warn_of_missing(path: str, consequence: str = "bitlathe takes a slower way round") -> None:
    """Once for each name."""
    name = path.replace(":", ".")
    library = name.partition(".")[0]
    message = f"this version of {library} has no {name}, so {consequence}; try a newer bitlathe"
    warnings.warn(message, RuntimeWarning, stacklevel=3)
