"""Steps that run other steps."""

from dataclasses import dataclass

from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.sizes import CACHE_LINE
from bitlathe.jit.types import U8


@dataclass(frozen=True)
class Series:
    """Small steps one after another on the first thread, which saves their barriers.

    Meanwhile the other threads fetch the start of the weights that are needed next.
    """

    # Then each step's function and the distance to its block, in slots. No step may claim work.
    arguments = Arguments("steps", "upcoming", "upcoming_bytes")

    def generate(self, v: Builder) -> None:
        with v.when(v.thread.equals(0)), v.loop(self.arguments.integer(v, "steps")) as index:
            entry = v.arguments + len(self.arguments.names) + 2 * index
            v.run_alone(entry.load(), v.arguments + (entry + 1).load())
        upcoming = self.arguments.pointer(v, "upcoming", U8)
        size = self.arguments.integer(v, "upcoming_bytes")
        with v.when(v.thread.equals(1)), v.loop(0, size, CACHE_LINE) as offset:
            (upcoming + offset).prefetch(level=2)
