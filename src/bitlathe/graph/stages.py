"""The two kinds of stage in a plan: a segment of native steps, and an operator left to PyTorch."""

from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bitlathe.compat.torch import alias, tree_leaves
from bitlathe.dispatch import Choice
from bitlathe.dispatch.isa import REFERENCE
from bitlathe.formats.names import dtype_name
from bitlathe.graph.memory import SCRATCH, Frame, Memory
from bitlathe.graph.nodes import Call, Node, views_in
from bitlathe.graph.steps import late_steps
from bitlathe.graph.views import FAULT
from bitlathe.jit.scratch import scratch
from bitlathe.jit.targets import Target
from bitlathe.kernels.cpu.fused.control import Series
from bitlathe.kernels.cpu.recurrent.preparation import BAD_SCHEDULE
from bitlathe.kernels.problems.recurrent import bad_schedule
from bitlathe.kernels.steps import Code, Scratch, Slot, Step, named, program_of

_KEPT_SIZES = 64  # of pictures, for which a segment keeps its argument blocks
_FETCHED_AHEAD = 32 << 10  # bytes of weights; about what arrives while a series runs


class OutOfRangeError(IndexError, RuntimeError):
    """torch's operators raise one or the other."""


class _Blocks(NamedTuple):
    """The argument blocks of some steps. Each slot is a constant plus two entries of the table."""

    steps: Sequence[Step]
    terms: NDArray[np.int64]

    @classmethod
    def of(cls, steps: Sequence[Step], memory: Memory) -> "_Blocks":
        slots = (slot for step in steps for slot in step.slots)
        return cls(steps, np.array([*map(memory.terms, slots)], np.int64))


class _Linked:
    """Steps that are ready to run."""

    def __init__(self, parts: Sequence[_Blocks], target: Target) -> None:
        steps = [step for part in parts for step in part.steps]
        self.is_small = all(step.is_small for step in steps)
        choices = [choice for step in steps for choice in step.choices]
        summary = f"{len(choices)} steps in one native call"
        self.choices = [Choice("plan", "plan.native", target.name, summary), *choices]
        late = [slot for step in steps for slot in step.slots if isinstance(slot, Scratch)]
        self.thread_bytes = max((each.thread_bytes for each in late), default=0)
        self.shared_bytes = max((each.shared_bytes for each in late), default=0)

        self.program, terms = program_of(steps), np.concatenate([part.terms for part in parts])
        self.constants = terms[:, 0].copy()
        self.patched = np.flatnonzero(terms[:, 1:].any(axis=1))
        self.sizes, self.addresses = (terms[self.patched, column] for column in (1, 2))

    def __call__(self, frame: Frame) -> None:
        block, table = self.constants.copy(), frame.table
        if size := frame.threads * self.thread_bytes + self.shared_bytes:
            _, table[SCRATCH], _owner = scratch(size)
        block[self.patched] += table[self.sizes] + table[self.addresses]
        self.program(block.tobytes(), 1 if self.is_small else frame.threads)


class NativeSegment:
    """Steps that run as one native call, in one parallel region.

    Nodes with `late_sizes` stay nodes. For each new set of sizes they alone are laid out again,
    which neither traces nor compiles.
    """

    def __init__(self, work: Sequence[Step | Node], memory: Memory, target: Target) -> None:
        self._memory, self._target = memory, target
        self._parts: list[_Blocks | Node] = []
        for is_step, run in groupby(work, lambda item: isinstance(item, Step)):
            items: list[Any] = list(run)
            self._parts += [_Blocks.of(_with_series(items, target), memory)] if is_step else items
        late = [part for part in self._parts if isinstance(part, Node)]
        for view in views_in(late):
            memory.terms(view)  # so that each call works out its offset
        sizes: Any = tuple(node.late_sizes for node in late)
        self._shapes = memory.listed(sizes)
        self._linked: dict[Any, _Linked] = {}
        slots = [item.slots for item in work if isinstance(item, Step)]
        self._may_fault = any(view.buffer is FAULT.buffer for view in views_in(slots))
        if all(isinstance(size, int) for each in sizes for size in each):
            self._link(sizes)

    def choices(self, frame: Frame) -> list[Choice]:
        return self._link(frame.geometries[self._shapes]).choices

    def __call__(self, frame: Frame) -> None:
        shapes = frame.geometries[self._shapes]
        (self._linked.get(shapes) or self._link(shapes))(frame)
        if self._may_fault and frame.arena.fault[0]:
            kind, number, rows, *_ = frame.arena.fault
            if kind == BAD_SCHEDULE:
                raise bad_schedule(number, rows)
            raise OutOfRangeError(f"index {number} is out of range for a table of {rows} rows")

    def _link(self, shapes: tuple[tuple[int, ...], ...]) -> _Linked:
        if (linked := self._linked.get(shapes)) is None:
            each = iter(shapes)
            parts = [
                _Blocks.of(late_steps(part, next(each)), self._memory)
                if isinstance(part, Node)
                else part
                for part in self._parts
            ]
            if len(self._linked) >= _KEPT_SIZES:
                self._linked.clear()
            linked = self._linked[shapes] = _Linked(parts, self._target)
        return linked


def _with_series(steps: Sequence[Step], target: Target) -> list[Step]:
    """Each run of small steps as one."""
    runs = [
        (small, list(run)) for small, run in groupby(steps, lambda s: s.is_small and not s.claims)
    ]
    joined = []
    for index, (is_small, run) in enumerate(runs):
        if not is_small:
            joined += run
            continue
        upcoming = runs[index + 1][1][0].streams if index + 1 < len(runs) else None
        ahead = upcoming and min(upcoming.elements, _FETCHED_AHEAD)
        head = named(Series.arguments, steps=len(run), upcoming=upcoming, upcoming_bytes=ahead)
        starts = accumulate((len(step.slots) for step in run), initial=len(head) + 2 * len(run))
        entries = [n for step, start in zip(run, starts, strict=False) for n in (step.code, start)]
        blocks: list[Slot] = [slot for step in run for slot in step.slots]
        choices = [choice for step in run for choice in step.choices]
        joined.append(Step(Code(target.name, Series()), head + entries + blocks, choices, True))
    return joined


class Fallback:
    """PyTorch reads its arguments where they lie, and its results stay where it put them."""

    def __init__(self, call: Call, memory: Memory) -> None:
        self.op, self.overwrites = call.op, call.overwrites
        self.args = memory.fetcher(call.args)
        self.kwargs = {name: memory.fetcher(value) for name, value in call.kwargs.items()}
        self.results = [
            (index, memory.entry_of(out.buffer), memory.geometry_of(out), out.dtype)
            for index, out in enumerate(call.out)
            if out is not None
        ]
        views = views_in((call.args, call.kwargs))
        problem = ", ".join(f"{dtype_name(view.dtype)}{list(view.shape)}" for view in views)
        self._choice = Choice(str(call.op), "pytorch", REFERENCE, problem, {"fused": call.reason})

    def choices(self, _: Frame) -> list[Choice]:
        return [self._choice]

    def __call__(self, frame: Frame) -> None:
        args = self.args(frame)
        if self.overwrites:
            args = (args[0].clone(), *args[1:])
        result = self.op(*args, **{name: fetch(frame) for name, fetch in self.kwargs.items()})
        leaves = [result] if isinstance(result, Tensor) else tree_leaves(result)
        for index, entry, geometry, dtype in self.results:
            frame.hold(entry, _laid_out(leaves[index].to(dtype), *frame.geometries[geometry]))


def _laid_out(
    tensor: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
) -> Tensor:
    """The start of a buffer in which `tensor` lies as it was traced: real kernels may differ."""
    if tensor.shape != shape:
        raise RuntimeError(f"an operator gave the shape {list(tensor.shape)}, not {list(shape)}")
    if tensor.stride() == strides and not offset and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    buffer = torch.empty(max(offset + last + 1, 0), dtype=tensor.dtype, device="cpu")
    alias(buffer, shape, strides, offset).copy_(tensor)
    return buffer
