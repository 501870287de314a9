"""Steps: which kernel runs, on which arguments. Eager calls and compiled plans both run these.

A step is plain data. It names its kernel by a description and not by an address, and the slots of
its argument block may stand for what only a call will know, so it can be compared and pickled.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

from bitlathe.dispatch import Choice
from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.compiler import Generator, Module, addresses_of
from bitlathe.jit.launch import Program, team_size
from bitlathe.jit.scratch import scratch
from bitlathe.jit.targets import TARGETS
from bitlathe.jit.types import I64

# An integer, None for a null address, a `Code` for its function's address, a `Scratch`, or whatever
# the caller will fill in: an `Argument` in an eager call, and a view or a symbolic size in a plan.
Slot = Any

WORTH_SHARING = 1 << 17  # multiplications; fewer take less time than waking a thread


class Kernel(Protocol):
    """A hashable description of one function. Equal ones share their code."""

    def generate(self, v: Builder) -> None: ...


@dataclass(frozen=True)
class Code:
    """A kernel for the target of this name."""

    target: str
    kernel: Kernel

    @property
    def generators(self) -> dict[str, Generator]:
        return {type(self.kernel).__name__.strip("_"): self.kernel.generate}

    def module(self) -> Module:
        return Module.generate(TARGETS[self.target], self.generators)


@cache
def address_of(code: Code) -> int:
    (address,) = addresses_of(TARGETS[code.target], code.generators).values()
    return address


@dataclass(frozen=True)
class Scratch:
    """Working memory that lasts for one step: a part for each thread, then one that they share."""

    thread_bytes: Slot
    shared_bytes: Slot = 0


@dataclass(frozen=True)
class Step:
    code: Code
    slots: Sequence[Slot]
    choices: Sequence[Choice] = ()  # what `explain` says of it
    is_small: bool = False  # one thread is quicker than a team
    claims: bool = False  # it shares its work through the team's counter
    streams: Slot = None  # weights that it reads from memory, from their start


def named(arguments: Arguments, **slots: Slot) -> list[Slot]:
    """The slots in the order of the block."""
    return [slots[name] for name in arguments.names]


def program_of(steps: Sequence[Step]) -> Program:
    """Compile the steps into one program, whose argument blocks follow one another."""
    starts = accumulate((len(step.slots) * I64.size for step in steps), initial=0)
    return Program(zip((address_of(step.code) for step in steps), starts, strict=False))


class Argument(NamedTuple):
    """A slot that an eager call fills with its argument of this number."""

    number: int


class NativeCall:
    """Steps that are ready to run. Call it with an integer, often an address, for each argument."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._program, slots = program_of(steps), [slot for step in steps for slot in step.slots]
        slots = [address_of(slot) if isinstance(slot, Code) else slot for slot in slots]
        self._is_small = all(step.is_small for step in steps)
        wanted = [slot for slot in slots if isinstance(slot, Scratch)] or [Scratch(0)]
        self._thread_bytes = max(each.thread_bytes for each in wanted)
        self._shared_bytes = max(each.shared_bytes for each in wanted)
        # The address of the scratch memory is appended to each call's arguments.
        slots = [Argument(-1) if isinstance(slot, Scratch) else slot or 0 for slot in slots]
        self._open = [
            (at, slot.number) for at, slot in enumerate(slots) if isinstance(slot, Argument)
        ]
        self._block = array("q", [0 if isinstance(slot, Argument) else slot for slot in slots])

    def __call__(self, *arguments: int) -> None:
        threads = 1 if self._is_small else team_size()
        _, memory, _owner = scratch(threads * self._thread_bytes + self._shared_bytes)
        block, program, arguments = self._block[:], self._program, (*arguments, memory)
        for at, number in self._open:
            block[at] = arguments[number]
        program.run(program.steps, block.tobytes(), threads)
