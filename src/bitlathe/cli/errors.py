"""A failure is one message on standard error and exit status 1."""

import functools
import warnings
from collections.abc import Callable
from typing import ParamSpec

import typer

from bitlathe.cli import output
from bitlathe.jit.settings import verbose

P = ParamSpec("P")

# The libraries raise these with a message that is meant for the user.
_WORDED = (ValueError, OSError, ImportError, MemoryError)


def reporting_errors(command: Callable[P, None]) -> Callable[P, None]:
    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                command(*args, **kwargs)
        except BrokenPipeError:  # the reader has left, as `head` does; Typer ends quietly
            raise
        except Exception as error:
            if verbose() and not isinstance(error, _WORDED):
                raise
            output.note(f"error: {describe(error)}")
            raise typer.Exit(1) from error

    return run


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    output.note(f"warning: {message}")


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, _WORDED):
        return str(error).strip()
    return f"{type(error).__name__}: {error} (BITLATHE_VERBOSE=1 shows where)"
