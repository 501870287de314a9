"""Copying a plain filter, whatever its layout, into the order in which tiles read it.

    [stripe][step][output][depth]

A *step* is the columns that one instruction consumes. In every layout a weight lies at its output's
offset plus its column's, so two short lists say where all of them are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import sub

from torch import Tensor

from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.targets import Target
from bitlathe.jit.types import Type
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.steps import Argument, Code, NativeCall, Step

ABSENT = -1  # in place of a column's offset: its weights are zero

# After these come the offsets of the outputs, then those of the columns.
_ARGUMENTS = Arguments("filter", "packed", "stripes", "steps")
_WORTH_SHARING = 1 << 16  # weights


def in_runs(offsets: Sequence[int], runs: int, unit: int, filler: int) -> list[int]:
    """Cut `offsets` into equal runs, and fill each up to whole units."""
    length = len(offsets) // runs
    starts, spare = range(0, len(offsets), length), [filler] * (-length % unit)
    return [offset for start in starts for offset in (*offsets[start : start + length], *spare)]


@dataclass(frozen=True)
class Packing:
    source: Type
    type: Type
    width: int  # outputs in a stripe
    sources: int = 1  # of a packed column: the first, less the others

    @property
    def depth(self) -> int:
        return 32 // self.type.bits

    def generate(self, v: Builder) -> None:
        filter = _ARGUMENTS.pointer(v, "filter", self.source)
        packed = _ARGUMENTS.pointer(v, "packed", self.type)
        stripes, steps = (_ARGUMENTS.integer(v, name) for name in ("stripes", "steps"))
        outputs = v.arguments + len(_ARGUMENTS.names)
        columns = outputs + stripes * self.width
        with v.loop(*v.share(stripes)) as stripe, v.loop(steps) as step:
            rows = [filter + (outputs + stripe * self.width + i).load() for i in range(self.width)]
            first = columns + step * (self.depth * self.sources)
            read = [
                self._column(rows, (first + i).load()) for i in range(self.depth * self.sources)
            ]
            parts = [
                reduce(sub, read[i : i + self.sources]) for i in range(0, len(read), self.sources)
            ]
            order = (part * self.width + i for i in range(self.width) for part in range(self.depth))
            place = (stripe * steps + step) * (self.width * self.depth)
            (packed + place).store(v.join(parts).shuffle(order))

    def _column(self, rows: list[Pointer], offset: Value) -> Value:
        v = offset.builder
        weights = v.join([(row + v.maximum(offset, 0)).load() for row in rows])
        return v.select(offset.equals(ABSENT), 0, weights.to(self.type))

    def bind(
        self, target: Target, outputs: Sequence[int], columns: Sequence[int]
    ) -> Callable[[Tensor], Tensor]:
        """From a filter to its packed copy. The offsets fill whole stripes and whole steps."""
        sizes = len(outputs) // self.width, len(columns) // self.sources // self.depth
        weights = len(outputs) * len(columns) // self.sources
        slots = [Argument(0), Argument(1), *sizes, *outputs, *columns]
        native = NativeCall(
            [Step(Code(target.name, self), slots, is_small=weights <= _WORTH_SHARING)]
        )

        def pack(filter: Tensor) -> Tensor:
            packed = filter.new_empty(weights * self.type.size // self.source.size)
            native(filter.data_ptr(), packed.data_ptr())
            return packed

        return pack
