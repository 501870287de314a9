"""A failure is one message on standard error and exit status 1."""

import functools
from collections.abc import Callable
from typing import ParamSpec

import typer

from bitlathe.jit.settings import verbose

P = ParamSpec("P")

# The libraries raise these with a message that is meant for the user.
_WORDED = (ValueError, OSError, ImportError)


def reporting_errors(command: Callable[P, None]) -> Callable[P, None]:
    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            command(*args, **kwargs)
        except BrokenPipeError:  # the reader has left, as `head` does; Typer ends quietly
            raise
        except Exception as error:
            if verbose():
                raise
            typer.echo(f"error: {_message(error)}", err=True)
            raise typer.Exit(1) from error

    return run


def _message(error: Exception) -> str:
    if isinstance(error, _WORDED):
        return str(error).strip()
    return f"{type(error).__name__}: {error} (set BITLATHE_VERBOSE=1 to see where)"
