"""Saying why PyTorch runs what could have been a plan."""

from bitlathe.dispatch import Choice
from bitlathe.dispatch.isa import REFERENCE


def eager_choice(what: str, reason: str) -> Choice:
    """For `explain`."""
    return Choice("plan", "pytorch", REFERENCE, what, {"plan.native": reason})


def reason_of(error: BaseException) -> str:
    return str(error).partition("\n")[0] or repr(error)
