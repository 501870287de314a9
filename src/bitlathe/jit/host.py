"""What this processor can run."""

from functools import cache

import llvmlite.binding as llvm
import torch

from bitlathe.jit.targets import TARGETS, Target
from bitlathe.jit.targets.portable import HOST_ARCHITECTURE

_ARM_FEATURES = {"neon": "neon", "dot": "dotprod", "i8mm": "i8mm"}  # torch's name: LLVM's


@cache
def features() -> frozenset[str]:
    """From the feature list alone: a virtual machine's processor name may promise more."""
    if HOST_ARCHITECTURE == "x86_64":  # LLVM also checks that the system saves the registers
        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    listed = torch.cpu.get_capabilities()  # LLVM does not report Arm's dot products
    return frozenset(name for key, name in _ARM_FEATURES.items() if listed.get(key))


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
