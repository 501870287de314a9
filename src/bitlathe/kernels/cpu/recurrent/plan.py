"""One pass over a layer: its arguments, its products, and the memory that a thread needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from bitlathe.jit.arguments import Arguments
from bitlathe.jit.scratch import aligned
from bitlathe.jit.sizes import ceil_div, round_up
from bitlathe.jit.targets import Target
from bitlathe.jit.types import F32
from bitlathe.kernels.cells import Cell, Phase, Times
from bitlathe.kernels.cpu.recurrent.multiplier import Multiplier, Size


class Sizes(NamedTuple):
    steps: Size
    batch: Size
    inputs: Size
    hidden: Size
    narrow: Size  # the width of the state: the projection's, or else `hidden`
    band: Size  # sequences that go through time together
    chunk: Size  # steps whose input products are made together
    share_units: Size  # 1 if threads share out the units, and 0 if the sequences
    keep_inputs: Size  # 1 if the input matrix is used more than once
    keep_others: Size


class Job(NamedTuple):
    """One of a pass's products, in terms of the matrix that it sees."""

    outputs: Size
    columns: Size
    units: Size  # outputs for each gate
    gates: range
    first_column: Size  # of the source array, and of the whole matrix
    rows: Size  # at most
    keep: Size


class Places(NamedTuple):
    """Byte offsets in a thread's memory."""

    pitch: Size
    input_totals: Size
    totals: Size
    rooms: Mapping[Times, Size]
    size: Size


@dataclass(frozen=True)
class Pass:
    target: Target
    cell: Cell
    purpose: Literal["inference", "training", "backward"]
    multipliers: tuple[Multiplier, ...]  # as the cell lists its matrices

    @property
    def is_forward(self) -> bool:
        return self.purpose != "backward"

    @property
    def phases(self) -> tuple[Phase, ...]:
        return self.cell.forward if self.is_forward else self.cell.backward

    @cached_property
    def arrays(self) -> tuple[str, ...]:
        """First those that the pass is given, then those that it fills."""
        cell = self.cell
        if not self.is_forward:
            return ("dy", *(f"d{state}" for state in cell.states), *cell.kept, *cell.gradients)
        kept = cell.kept if self.purpose == "training" else ()
        return ("input", "initial_h", *cell.states, "y", *cell.between, *kept)

    @cached_property
    def arguments(self) -> Arguments:
        parts = (f"{name}{part}" for name in self.cell.matrices for part in ("", "_bias", "_grid"))
        functions = (f"{name}_function" for name in self.cell.matrices)
        fixed = (*Sizes._fields, *functions, "scratch", "starts", "reverse")
        return Arguments(*fixed, *parts, *self.arrays)

    @property
    def input_product(self) -> Times:
        return Times("input", "ih", range(self.cell.gates))

    @cached_property
    def grain(self) -> int:
        """Threads' shares are multiples of this many units."""
        return max(multiplier.width(self.target) for multiplier in self.multipliers)

    def multiplier(self, matrix: str) -> Multiplier:
        return self.multipliers[self.cell.matrices.index(matrix)]

    def share(self, units: Size, sharers: Size) -> Size:
        return round_up(ceil_div(units, sharers), self.grain)

    def jobs(self, sizes: Sizes) -> dict[Times, Job]:
        gates, hidden, narrow = self.cell.gates, sizes.hidden, sizes.narrow
        shapes = {"hh": (gates, hidden, narrow), "hr": (1, narrow, hidden)}
        jobs = {}
        if self.is_forward:
            shape = gates * hidden, sizes.inputs, hidden
            rows = sizes.band * sizes.chunk
            jobs[self.input_product] = Job(*shape, range(gates), 0, rows, sizes.keep_inputs)
        for times in filter(None, (phase.product for phase in self.phases)):
            count, units, columns = shapes[times.matrix]
            if self.is_forward:
                view = count * units, columns, units, times.gates, 0
            else:
                first = units * times.gates.start
                view = columns, units * len(times.gates), columns, range(1), first
            jobs[times] = Job(*view, sizes.band, sizes.keep_others)
        return jobs

    def places(self, sizes: Sizes, sharers: Size) -> Places:
        pitch = self.share(sizes.hidden, sharers) + self.grain
        step_bytes = sizes.band * pitch * (self.cell.gates * F32.size)
        input_totals = self.grain * F32.size
        totals = input_totals + step_bytes * sizes.chunk
        size, rooms = totals + step_bytes, {}
        for times, job in self.jobs(sizes).items():
            rooms[times], kept = size, job.keep * pitch * len(job.gates)
            room = self.multiplier(times.matrix).room(self.target, job.rows, job.columns, kept)
            size += aligned(room)
        return Places(pitch, input_totals, totals, rooms, size)
