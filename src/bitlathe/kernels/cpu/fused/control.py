"""Steps that run other steps."""

from dataclasses import dataclass

from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import COUNTER_BYTES, Builder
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
class ForEachGroup:
    """Runs a matmul once for each run of rows, with the next matrix of a stack: a layer of experts.

    The whole team works on each group, through a counter of the group's own. So a thread that finds
    one group finished goes on to the next, and none waits.
    """

    slots: int  # in the matmul's block, which follows the named ones. It must not use a barrier
    places: tuple[int, int, int, int]  # in that block: the rows, and where x, out and weights start

    # `ends` are int64, and each group has `COUNTER_BYTES` of zeros. The strides count bytes.
    arguments = Arguments(
        *(
            "function",
            "groups",
            "ends",
            "rows",
            "counters",
            "x_stride",
            "out_stride",
            "matrix_stride",
        )
    )

    def generate(self, v: Builder) -> None:
        named = {name: self.arguments.integer(v, name) for name in self.arguments.names}
        template, block = v.arguments + len(self.arguments.names), v.stack(I64, self.slots)
        block.copy_from(template, self.slots)
        start, (rows, *addresses) = v.variable(v.index(0)), self.places
        with v.loop(named["groups"]) as group:
            end = (v.pointer(named["ends"], I64) + group).load()
            stop = v.minimum(v.maximum(end, start.value), named["rows"])
            moves = (
                start.value * named["x_stride"],
                start.value * named["out_stride"],
                group * named["matrix_stride"],
            )
            with v.when(stop > start.value):
                (block + rows).store(stop - start.value)
                for place, move in zip(addresses, moves, strict=True):
                    (block + place).store((template + place).load() + move)
                counter = v.pointer(named["counters"] + group * COUNTER_BYTES, I64)
                v.run_together(named["function"], block, counter)
            start.value = stop
