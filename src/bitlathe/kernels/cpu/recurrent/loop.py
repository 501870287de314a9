"""The time loop, as one thread runs it.

Sequences go through time in bands, and a band's input products are made for a chunk of steps at a
time, so working memory grows with neither the batch nor the number of steps.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product

from bitlathe.jit.builder import Builder
from bitlathe.jit.types import F32, I64, U8
from bitlathe.jit.values import Index, Pointer, Value
from bitlathe.kernels.cells import BY_GATE, CARRIED, NARROW, Phase, Times
from bitlathe.kernels.cpu.elementwise.functions import vector_functions
from bitlathe.kernels.cpu.matmul import BAND_ROWS
from bitlathe.kernels.cpu.recurrent.encoders import on_grid
from bitlathe.kernels.cpu.recurrent.multiplier import send
from bitlathe.kernels.cpu.recurrent.plan import Pass, Sizes

_LINE = 16  # floats
_REGISTERS = 4  # of units at a time: fewer would wait on the activations' long chains


def generate(plan: Pass, v: Builder) -> None:
    _Loop(v, plan).run()


@dataclass(frozen=True)
class _Step:
    """The sequences of one band that have a token at one step."""

    sequence: Value  # the first
    token: Value  # its row
    rows: Value


class _Loop:
    def __init__(self, v: Builder, plan: Pass) -> None:
        self.v, self.plan = v, plan
        self.argument: Callable[[str], Value] = {
            name: plan.arguments.integer(v, name) for name in plan.arguments.names
        }.__getitem__
        self.sizes = Sizes(*map(self.argument, Sizes._fields))
        self.share_units = self.sizes.share_units.equals(1)
        self.sharers = v.select(self.share_units, v.threads, 1)
        self.jobs, self.places = plan.jobs(self.sizes), plan.places(self.sizes, self.sharers)
        self.memory = v.pointer(self.argument("scratch"), U8) + v.thread * self.places.size
        self.totals = (self.memory + self.places.totals).view(F32)
        self.input_totals = (self.memory + self.places.input_totals).view(F32)
        self.row_stride = self.places.pitch * plan.cell.gates
        self.sources = v.stack(I64, BAND_ROWS)
        self.turns = {times: v.variable(v.index(0)) for times in self.jobs}

    def run(self) -> None:
        v, sizes = self.v, self.sizes
        first, stop = v.share(sizes.batch)
        first = v.select(self.share_units, 0, first)
        stop = v.select(self.share_units, sizes.batch, stop)
        with v.loop(first, stop, sizes.band) as sequence:
            step_at = partial(self._step, sequence, v.minimum(sizes.band, stop - sequence))
            with v.loop(0, sizes.steps, sizes.chunk) as start:
                end = v.minimum(start + sizes.chunk, sizes.steps)
                if self.plan.is_forward:
                    self._multiply_inputs(step_at, start, end)
                done = v.variable(v.index(0))
                with v.loop(start, end) as position:
                    step, before = step_at(position), step_at(position - 1)
                    for phase in self.plan.phases:
                        if phase.product is not None:
                            self._multiply_states(phase.product, step, before)
                        self._apply(phase, step, self.input_totals + done.value * self.row_stride)
                    done.value += step.rows

    def _step(self, sequence: Value, band: Value, position: Value) -> _Step:
        """`position` counts steps in the order of the pass. Before the first there are no rows."""
        v, within = self.v, self.v.maximum(position, 0)
        time = v.select(self.argument("reverse").equals(0), within, self.sizes.steps - 1 - within)
        starts = v.pointer(self.argument("starts"), I64) + time
        token = starts.load() + sequence
        rows = v.maximum(v.minimum((starts + 1).load() - token, band), 0)
        return _Step(sequence, token, v.select(position < 0, 0, rows))

    def _width(self, array: str) -> Value:
        size = "inputs" if array == "input" else "narrow" if array in NARROW else "hidden"
        return self.argument(size) * (self.plan.cell.gates if array in BY_GATE else 1)

    def _row(self, array: str, step: _Step, row: Value) -> Pointer:
        first = step.sequence if array in CARRIED else step.token
        return self.v.pointer(self.argument(array), F32) + (first + row) * self._width(array)

    def _share(self, units: Value) -> tuple[Value, Value]:
        """The first of this thread's units, and their number, which may be negative."""
        share = self.plan.share(units, self.sharers)
        first = self.v.select(self.share_units, self.v.thread * share, 0)
        return first, self.v.minimum(share, units - first)

    def _multiply_inputs(self, step_at: Callable[[Value], _Step], start: Value, end: Value) -> None:
        v, rows = self.v, self.v.variable(self.v.index(0))
        with v.loop(start, end) as position:
            step = step_at(position)
            with v.loop(step.rows) as row:
                (self.sources + rows.value + row).store(self._row("input", step, row).address)
            rows.value += step.rows
        self._multiply(self.plan.input_product, rows.value, self.input_totals)

    def _multiply_states(self, times: Times, step: _Step, before: _Step) -> None:
        v = self.v
        with v.loop(step.rows) as row:
            if times.source == "h":  # a quicker thread may update `h` itself while this one reads
                output, initial = self._row("y", before, row), self._row("initial_h", step, row)
                source = v.select(row < before.rows, output.address, initial.address)
            else:
                source = (
                    self._row(times.source, step, row) + self.jobs[times].first_column
                ).address
            (self.sources + row).store(source)
        with v.when(self.share_units):
            v.barrier()
        self._multiply(times, step.rows, self.totals)

    def _multiply(self, times: Times, rows: Value, totals: Pointer) -> None:
        v, job, turn = self.v, self.jobs[times], self.turns[times]
        first, count = self._share(job.units)
        skipped = job.outputs * job.first_column * F32.size
        with v.when((count > 0) & (rows > 0)):
            send(
                v,
                self.argument(f"{times.matrix}_function"),
                weights=self.argument(times.matrix) + skipped,
                bias=self.argument(f"{times.matrix}_bias"),
                grid=self.argument(f"{times.matrix}_grid"),
                outputs=job.outputs,
                columns=job.columns,
                output_stride=job.columns if self.plan.is_forward else 1,
                column_stride=1 if self.plan.is_forward else job.outputs,
                sources=self.sources.address,
                rows=rows,
                first=first + job.units * job.gates.start,
                units=count,
                gates=len(job.gates),
                gate_step=job.units,
                totals=totals.address,
                row_stride=self.row_stride,
                pitch=self.places.pitch,
                room=(self.memory + self.places.rooms[times]).address,
                keep=job.keep,
                turn=turn.value,
            )
            turn.value += 1

    def _apply(self, phase: Phase, step: _Step, input_totals: Pointer) -> None:
        v, plan, lanes = self.v, self.plan, min(_REGISTERS * self.v.lanes(), 2 * self.plan.grain)
        first, count = self._share(self.sizes.narrow if phase.narrow else self.sizes.hidden)
        with v.loop(step.rows) as row, v.loop(0, count, lanes) as unit:
            left = count - unit

            def place(array: str, gate: Index = 0) -> Pointer:
                column = first + unit + self.argument("hidden") * gate
                return self._row(array, step, row) + column

            def read(name: str) -> Value | list[Value]:
                if name not in ("x", "p"):
                    return place(name).load(lanes, count=left)
                own = (input_totals if name == "x" else self.totals) + (
                    row * self.row_stride + unit
                )
                gates = range(plan.cell.gates)
                return [(own + self.places.pitch * gate).load(lanes) for gate in gates]

            if "x" in phase.reads:  # a chunk's input products outgrow the nearer caches
                ahead = input_totals + ((row + 1) * self.row_stride + unit)
                for gate, line in product(range(plan.cell.gates), range(0, lanes, _LINE)):
                    (ahead + (self.places.pitch * gate + line)).prefetch()
            results = phase.formula(vector_functions(v), *map(read, phase.reads))
            if "h" in results:
                results["h"] = results["y"] = self._as_state(results["h"])
            for array in filter(results.__contains__, plan.arrays):
                values = results[array] if array in BY_GATE else [results[array]]
                for gate, value in enumerate(values):
                    if value is not None:
                        place(array, gate).store(value, count=left)

    def _as_state(self, h: Value) -> Value:
        if self.plan.multiplier("hh").inputs == "u8":
            return on_grid(h, self.v.pointer(self.argument("hh_grid"), F32))
        return h
