"""Saying why PyTorch runs what could have been a plan."""

import sys

from bitlathe.dispatch import Choice
from bitlathe.dispatch.isa import REFERENCE
from bitlathe.jit.settings import verbose


def eager_choice(what: str, reason: str) -> Choice:
    """For `explain`."""
    return Choice("plan", "pytorch", REFERENCE, what, {"plan.native": reason})


def reason_of(error: BaseException) -> str:
    return str(error).partition("\n")[0] or repr(error)


def tell(news: str) -> None:
    """Of a model, for whoever has set `BITLATHE_VERBOSE`."""
    if verbose():
        print(f"bitlathe: compiling a model, {news}", file=sys.stderr)
