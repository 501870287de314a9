"""A chain of steps that treat their rows apart, run on one band of rows after another.

A thread that takes a band through the whole chain waits at no barrier, and finds each step's input
in its own cache. The rows come in *units*: single ones, or whole samples if they attend.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import COUNTER_BYTES, Builder
from bitlathe.jit.sizes import ceil_div
from bitlathe.jit.types import I64, U8
from bitlathe.jit.values import Pointer, Value

# After these, each step has an `ENTRY`, its argument block, and a `PATCH` for each term of a slot
# that depends on the band. `band` and `fewest` are the most and the least units for one thread.
ARGUMENTS = Arguments(
    *("steps", "units", "band", "fewest"),
    *("memory", "block_bytes", "scratch_bytes", "unit_bytes"),
)
ENTRY = Arguments("function", "slots", "patches")
PATCH = Arguments("slot", "variable", "factor")

# With this many units for each thread, an odd one out does not keep the others waiting long.
_EVEN_ENOUGH = 8
_TAPER = 3  # how many times smaller the last bands are


class Variable(IntEnum):
    FIRST = 0  # unit of the band
    COUNT = 1  # of its units
    SCRATCH = 2  # the address of the steps' scratch memory
    BETWEEN = 3  # that of what they pass to one another


def thread_bytes(block_bytes: int, scratch_bytes: int) -> int:
    """Two sets of counters and a block for each thread come first, and then all workspaces.

    A workspace is scratch memory and the `unit_bytes` of a band. The threads' bands have no more
    units together than there are.
    """
    return 2 * COUNTER_BYTES + block_bytes + scratch_bytes


@dataclass(frozen=True)
class ByBands:
    def generate(self, v: Builder) -> None:
        thread = _Thread(v)
        units, fewest = thread["units"], thread["fewest"]
        is_even = (units % v.threads).equals(0) | (units >= v.threads * _EVEN_ENOUGH)
        are_enough = (units >= v.threads * fewest) & is_even
        with v.when(are_enough):
            thread.run_apart()
        with v.when(~are_enough):
            thread.run_together()


class _Thread:
    def __init__(self, v: Builder) -> None:
        self.v, self._memory = v, ARGUMENTS.pointer(v, "memory", U8)
        head = 2 * COUNTER_BYTES + self["block_bytes"]
        self._own, self._workspaces = (self._memory + n * head for n in (v.thread, v.threads))

    def __getitem__(self, name: str) -> Value:
        return ARGUMENTS.integer(self.v, name)

    def run_apart(self) -> None:
        """Each thread has bands of its own. The last ones are smaller, so that all end together.

        Their bounds do not depend on who claims them, so neither does any rounding.
        """
        v, units, counters = self.v, self["units"], self._own.view(I64)
        band = v.minimum(self["band"], units // v.threads)
        scratch = self._workspaces + v.thread * (self["scratch_bytes"] + band * self["unit_bytes"])
        full_bands = v.maximum(units // (band * v.threads) - 1, 0) * v.threads
        rest = units - full_bands * band
        rounds = ceil_div(rest, ceil_div(band, _TAPER) * v.threads)
        small_bands = v.minimum(rounds * v.threads, rest)
        with v.claim(full_bands + small_bands, singly=True) as number:
            first, stop = (
                v.minimum(n, full_bands) * band + v.maximum(n - full_bands, 0) * rest // small_bands
                for n in (number, number + 1)
            )
            for function, block in self._steps(first, stop, scratch, v.index(1)):
                v.renew(counters)
                v.run_alone(function, block, counters)

    def run_together(self) -> None:
        """The team shares each step, on as many units as all its workspaces hold."""
        v, units, turn = self.v, self["units"], self.v.variable(self.v.index(0))

        def counters(turn: Value) -> Pointer:
            return (self._memory + (turn & 1) * COUNTER_BYTES).view(I64)

        with v.when(v.thread.equals(0)):
            v.renew(counters(turn.value))
        with v.loop(bands := ceil_div(units, self["band"] * v.threads)) as band:
            first, stop = (n * units // bands for n in (band, band + 1))
            for function, block in self._steps(first, stop, self._workspaces, v.threads):
                v.barrier()
                with v.when(v.thread.equals(0)):  # the next step's counters are idle until then
                    v.renew(counters(turn.value + 1))
                v.run_together(function, block, counters(turn.value))
                turn.value += 1

    def _steps(
        self, first: Value, stop: Value, scratch: Pointer, team: Value
    ) -> Iterator[tuple[Value, Pointer]]:
        """Yields once, inside a loop over the steps: a function, and its block for this band."""
        v, block = self.v, (self._own + 2 * COUNTER_BYTES).view(I64)
        between = scratch + team * self["scratch_bytes"]
        variables = v.stack(I64, len(Variable))
        variables.store(v.join([first, stop - first, scratch.address, between.address]))
        position = v.variable(v.index(len(ARGUMENTS.names)))

        def read(record: Arguments) -> list[Value]:
            start = v.arguments + position.value
            position.value += len(record.names)
            return [(start + n).load() for n in range(len(record.names))]

        with v.loop(self["steps"]):
            function, slots, patches = read(ENTRY)
            block.copy_from(v.arguments + position.value, slots)
            position.value += slots
            with v.loop(patches):
                slot, variable, factor = read(PATCH)
                (block + slot).store((block + slot).load() + (variables + variable).load() * factor)
            yield function, block
