"""Steps that run or guard other steps."""

from dataclasses import dataclass

from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.sizes import CACHE_LINE
from bitlathe.jit.types import I64, U8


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


@dataclass(frozen=True)
class Bounds:
    """Replaces row numbers that a table lacks with 0, and notes one of them for Python to raise."""

    # `fault` is a flag, then the number and the table's rows.
    arguments = Arguments("numbers", "count", "rows", "fault")

    def generate(self, v: Builder) -> None:
        numbers, fault = (self.arguments.pointer(v, name, I64) for name in ("numbers", "fault"))
        rows = self.arguments.integer(v, "rows")
        with v.when(v.thread.equals(0)), v.loop(self.arguments.integer(v, "count")) as index:
            number = (numbers + index).load()
            with v.when((number < 0) | (number >= rows)):
                (numbers + index).store(v.index(0))
                for slot, value in enumerate((v.index(1), number, rows)):
                    (fault + slot).store(value)
