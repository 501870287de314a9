"""Which targets may be used: what the processor has, under the user's limits."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from bitlathe.formats.names import look_up
from bitlathe.jit import host, self_check
from bitlathe.jit.targets import TARGETS, Target

REFERENCE = "reference"
_LIMITS: dict[str, Target | None] = {**TARGETS, REFERENCE: None}

# Whoever keeps a prepared kernel keys it by this value.
ISA_LIMIT: ContextVar[str | None] = ContextVar("isa_limit", default=None)


@contextmanager
def limit_isa(name: str) -> Iterator[None]:
    """Use no instruction set above `name` in this block. `"reference"` turns generated code off.

    The limit holds for the calling thread. `BITLATHE_MAX_ISA` sets one for the whole process.
    """
    look_up("instruction set", name, _LIMITS)
    token = ISA_LIMIT.set(name)
    try:
        yield
    finally:
        ISA_LIMIT.reset(token)


def limits() -> tuple[tuple[str, str], ...]:
    """The limits in force: who set each, and the instruction set it names."""
    variable = os.environ.get("BITLATHE_MAX_ISA") or None
    if variable is not None:
        look_up("BITLATHE_MAX_ISA", variable, _LIMITS)
    settings = (("BITLATHE_MAX_ISA", variable), ("limit_isa", ISA_LIMIT.get()))
    return tuple((source, name) for source, name in settings if name is not None)


def target_objection(target: Target) -> str | None:
    if reason := host.objection(target):
        return reason
    for source, name in limits():
        limit = _LIMITS[name]
        if limit is None or not limit.includes(target):
            return f"{source} allows nothing above {name}"
    if target.opt_in and target.name not in dict(limits()).values():
        return (
            f"{target.name} has never run on real hardware; BITLATHE_MAX_ISA={target.name} opts in"
        )
    return host.memory_objection() or self_check.objection(target)


def best_target() -> Target | None:
    """The best target that may be used now; None where generated code is off."""
    return next((t for t in TARGETS.values() if target_objection(t) is None), None)
