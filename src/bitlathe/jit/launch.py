"""Running generated functions on PyTorch's threads.

A *program* is a list of steps, each a function and where its argument block starts. All steps run
in one parallel region of the OpenMP runtime that torch has loaded, with a barrier between them.
"""

import ctypes
import os
import struct
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial

import torch

from bitlathe.jit import openmp
from bitlathe.jit.builder import QUEUE_SLOTS, QUEUES, Builder
from bitlathe.jit.compiler import Generator, addresses_of
from bitlathe.jit.targets import Target
from bitlathe.jit.targets.portable import PORTABLE
from bitlathe.jit.types import I64, U8
from bitlathe.jit.values import Index, Pointer

# A program is the runtime's addresses and the number of steps, then each step's pair.
HEAD = struct.Struct(f"{openmp.SLOTS + 1}q")
STEP = struct.Struct("2q")
# A job is its program and arguments, then a record for even steps and one for odd steps. A record
# is the claim counters, and after the first the barrier function and the program, which that needs.
_COUNTERS = (QUEUE_SLOTS, (1 + QUEUES) * QUEUE_SLOTS)
_JOB_SLOTS = (1 + 2 * QUEUES) * QUEUE_SLOTS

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
    return torch.get_num_threads() if openmp.runtime() and not _forked else 1


class Program:
    """Call it with the argument blocks and a thread count. It releases the GIL while it runs."""

    def __init__(self, steps: Iterable[tuple[int, int]]) -> None:
        """Each step is a function's address and the byte offset of its block in `arguments`."""
        pairs, runtime = [STEP.pack(*step) for step in steps], openmp.runtime()
        table = [*(runtime.addresses if runtime else ()), *[0] * openmp.SLOTS][: openmp.SLOTS]
        self.steps = HEAD.pack(*table, len(pairs)) + b"".join(pairs)
        self.run = _entry_point(runtime)

    @classmethod
    def of(cls, *functions: int) -> "Program":
        """Functions that share one argument block."""
        return cls((function, 0) for function in functions)

    @classmethod
    def compile(cls, target: Target, generators: Mapping[str, Generator]) -> "Program":
        """These generators' functions, in order, on one argument block."""
        return cls.of(*addresses_of(target, generators).values())

    def __call__(self, arguments: bytes, threads: int) -> None:
        self.run(self.steps, arguments, threads)


def _run_steps(
    v: Builder, job: Pointer, thread: Index, threads: Index, barrier: Callable[[], None]
) -> None:
    program, arguments = v.pointer(job.load(), I64), v.pointer((job + 1).load(), U8)
    with v.loop((program + openmp.SLOTS).load()) as index:
        with v.when(index > 0):
            barrier()
        even, odd = (v.index(slot) for slot in _COUNTERS)
        is_even = (index & 1).equals(0)
        with v.when(v.index(thread).equals(0)):  # the next step's counters are idle until then
            v.clear_counters(job + v.select(is_even, odd, even), threads)
        step = program + (openmp.SLOTS + 1) + 2 * index
        function, block = v.pointer(step.load(), U8), arguments + (step + 1).load()
        team, claimed = f"{v.index(thread)}, {v.index(threads)}", job + v.select(is_even, even, odd)
        v.write(f"call void {function.name}({block}, {team}, {claimed})")


def _generate_worker(runtime: openmp.Runtime, v: Builder) -> None:
    job = runtime.job_of(v)
    program = v.pointer(job.load(), I64)
    _run_steps(v, job, *runtime.team(v, program), partial(runtime.barrier, v, program))


def _generate_barrier(runtime: openmp.Runtime, v: Builder) -> None:
    runtime.barrier(v, v.pointer((v.arguments + 2).load(), I64))


def _generate_launch(runtime: openmp.Runtime | None, v: Builder) -> None:
    """Its parameters are the program, the address of the argument blocks, and the threads."""
    program, arguments, threads = v.arguments, v.thread, v.threads
    job = v.stack(I64, _JOB_SLOTS)
    job.store(v.join([program.address, arguments]))
    v.clear_counters(job + _COUNTERS[0], threads)
    shared = (threads > 1) & (runtime is not None)
    if runtime is not None:
        with v.when(shared):
            for record in _COUNTERS:
                (job + (record + 1)).store(Pointer(v, U8, "@barrier").address)
                (job + (record + 2)).store(program.address)
            runtime.fork(v, program, "worker", job, threads)
    with v.when(~shared):
        _run_steps(v, job, 0, 1, lambda: None)


@cache
def _entry_point(runtime: openmp.Runtime | None) -> Callable[[bytes, bytes, int], None]:
    generators = {"launch": partial(_generate_launch, runtime)}
    if runtime is not None:
        generators["worker"] = partial(_generate_worker, runtime)
        generators["barrier"] = partial(_generate_barrier, runtime)
    signature = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int64)
    return signature(addresses_of(PORTABLE, generators)["launch"])
