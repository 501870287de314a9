"""Running generated functions on PyTorch's threads.

A *program* is a list of steps, each a function and where its argument block starts. All steps run
in one parallel region of the OpenMP runtime that torch has loaded, with a barrier between them.
"""

import ctypes
import os
import struct
from collections.abc import Callable, Iterable
from functools import cache

import torch

from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.compiler import Module
from bitlathe.jit.targets.portable import PORTABLE
from bitlathe.jit.types import I32, I64, U8

_OPENMP = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")
_PROGRAM = Arguments(*_OPENMP, "steps")  # then a (function, offset) pair for each step
# A job is its program, arguments and thread count, then the claim counters of even and odd steps.
_COUNTERS = (16, 32)  # in cache lines of their own
_JOB_SLOTS = 48

_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def team_size() -> int:
    """Threads for a problem worth sharing: all of torch's, since fewer would shrink the pool.

    A forked child has the pool's bookkeeping but not its threads, so it works alone.
    """
    return torch.get_num_threads() if _openmp() and not _forked else 1


class Program:
    """Call it with the argument blocks and a thread count. It releases the GIL while it runs."""

    def __init__(self, steps: Iterable[tuple[int, int]]) -> None:
        """Each step is a function's address and the byte offset of its block in `arguments`."""
        pairs = [struct.pack("2q", *step) for step in steps]
        runtime = _openmp() or (0,) * len(_OPENMP)
        self.steps = _PROGRAM.pack(*runtime, len(pairs)) + b"".join(pairs)
        self.run = _entry_point()

    @classmethod
    def of(cls, *functions: int) -> "Program":
        """Functions that share one argument block."""
        return cls((function, 0) for function in functions)

    def __call__(self, arguments: bytes, threads: int) -> None:
        self.run(self.steps, arguments, threads)


@cache
def _openmp() -> tuple[int, ...] | None:
    try:
        library = ctypes.CDLL(torch._C.__file__)
        return tuple(ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in _OPENMP)
    except (OSError, AttributeError):
        return None


def _generate_worker(v: Builder) -> None:
    """One thread's walk through the steps. OpenMP calls it with the first parameter only."""
    program = v.pointer(v.arguments.load(), I64)
    arguments = v.pointer((v.arguments + 1).load(), U8)
    shared = (v.arguments + 2).load() > 1

    def runtime(name: str) -> str:
        return v.pointer((program + _PROGRAM.names.index(name)).load(), U8).name

    thread, threads = v.variable(v.index(0)), v.variable(v.index(1))
    with v.when(shared):  # the team may be smaller than was asked for
        thread.value = v.emit(I32, 1, f"call i32 {runtime('omp_get_thread_num')}()").to(I64)
        threads.value = v.emit(I32, 1, f"call i32 {runtime('omp_get_num_threads')}()").to(I64)
    with v.loop((program + _PROGRAM.names.index("steps")).load()) as index:
        with v.when(shared & (index > 0)):
            v.write(f"call void {runtime('GOMP_barrier')}()")
        step = program + len(_PROGRAM.names) + 2 * index
        function, block = v.pointer(step.load(), U8), arguments + (step + 1).load()
        even, odd = (v.index(slot) for slot in _COUNTERS)
        is_even = (index & 1).equals(0)
        with v.when(thread.value.equals(0)):  # the next step's counter is idle until the barrier
            (v.arguments + v.select(is_even, odd, even)).store(v.index(0))
        claimed = v.arguments + v.select(is_even, even, odd)
        v.write(f"call void {function.name}({block}, {thread.value}, {threads.value}, {claimed})")


def _generate_entry(v: Builder) -> None:
    """Takes the program, the address of the argument blocks, and the number of threads."""
    job = v.stack(I64, _JOB_SLOTS)
    for slot, value in enumerate((v.arguments.address, v.thread, v.threads)):
        (job + slot).store(value)
    (job + _COUNTERS[0]).store(v.index(0))
    with v.when(v.threads > 1):
        parallel = _PROGRAM.pointer(v, "GOMP_parallel", U8)
        v.write(f"call void {parallel.name}(ptr @worker, {job}, {v.threads.to(I32)}, i32 0)")
    with v.when(v.threads <= 1):
        v.write(f"call void @worker({job}, i64 0, i64 1, ptr null)")


@cache
def _entry_point() -> Callable[[bytes, bytes, int], None]:
    module = Module.generate(PORTABLE, {"worker": _generate_worker, "launch": _generate_entry})
    signature = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int64)
    return signature(module.load()["launch"])
