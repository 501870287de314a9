"""What this processor can run."""

from functools import cache

import llvmlite.binding as llvm

from bitlathe.jit.targets import TARGETS, Target
from bitlathe.jit.targets.portable import HOST_ARCHITECTURE


@cache
def features() -> frozenset[str]:
    """From the feature list alone: a virtual machine's processor name may promise more."""
    try:
        listed = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot ask on this system
        return frozenset()
    return frozenset(name for name, present in listed.items() if present)


def processor_name() -> str:
    return str(llvm.get_host_cpu_name())


def objection(target: Target) -> str | None:
    if target.architecture != HOST_ARCHITECTURE:
        return f"this processor is {HOST_ARCHITECTURE}, not {target.architecture}"
    if missing := target.features - features():
        return f"this processor lacks {', '.join(sorted(missing))}"
    return None


def best_target() -> Target:
    return next(target for target in TARGETS.values() if objection(target) is None)
