"""What this processor can run."""

import ctypes
import mmap
import os
import warnings
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import torch

from bitlathe.jit.targets import TARGETS, Target
from bitlathe.jit.targets.portable import HOST_ARCHITECTURE

# torch's name: LLVM's
_ARM_FEATURES = {"neon": "neon", "dot": "dotprod", "i8mm": "i8mm", "bf16": "bf16"}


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


def memory_objection() -> str | None:
    """Why this process cannot make memory executable. LLVM would abort it on finding that out.

    systemd's `MemoryDenyWriteExecute` and SELinux forbid it. A process may also give up the right
    while it runs, so the answer is not remembered.
    """
    if os.name != "posix":
        return None
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) as page:
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        if _mprotect()(address, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC) == 0:
            return None
    return _warn_of_forbidden_memory()


@cache
def _mprotect() -> Any:
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return signature(("mprotect", ctypes.CDLL(None)))


@cache
def _warn_of_forbidden_memory() -> str:
    reason = "the system does not let this process make memory executable"
    message = f"bitlathe runs its slow reference kernels: {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return reason


def best_target() -> Target:
    return next(target for target in TARGETS.values() if objection(target) is None)
