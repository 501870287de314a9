"""A graph made ready to run."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import compress, groupby
from operator import attrgetter, call, eq, itemgetter, mul
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from bitlathe.compat.collector import collecting_rarely
from bitlathe.dispatch import RECORDING, best_target, record
from bitlathe.dispatch.isa import limits
from bitlathe.graph import arena, interrupts
from bitlathe.graph.bands import in_bands
from bitlathe.graph.eager import reason_of
from bitlathe.graph.lowering import lower
from bitlathe.graph.memory import ARENA, FIRST_BUFFER, Frame, Memory
from bitlathe.graph.nodes import Call, Graph, Node, views_in
from bitlathe.graph.passes import optimize
from bitlathe.graph.passes.padding import Packed, pack_tokens
from bitlathe.graph.profiling import PROFILE, TimedStage
from bitlathe.graph.recycling import Recycler
from bitlathe.graph.sizes import Size, evaluator
from bitlathe.graph.stages import Fallback, NativeSegment
from bitlathe.graph.steps import steps_for
from bitlathe.graph.views import Buffer
from bitlathe.jit.launch import team_size
from bitlathe.jit.targets import Target
from bitlathe.kernels.steps import Step
from bitlathe.ops._operands import require_memory

T = TypeVar("T")
_BEYOND_OFFSETS = 1 << 40  # bytes; no storage is this large, and most addresses are higher
_packed_of = attrgetter("_packed")


class Planner:
    """Call it for the plan on the best target that may be used now, or for why there is none."""

    def __init__(self, recorded: Callable[[], Graph], optimized: Graph | None = None) -> None:
        """`optimized` is for the limits that are in force now."""
        self._recorded = recorded
        self._made: dict[object, Any] = {("graph", limits()): optimized} if optimized else {}

    def __call__(self) -> "Plan | str":
        return self._kept(("plan", PROFILE.get() is None), self.optimized, Plan)

    def optimized(self) -> Graph | str:
        return self._kept("graph", self._recorded, lambda graph, _: optimize(lower(graph)))

    def packed(
        self, mask: int, shape: tuple[Size, ...], arguments: int, serves: Callable[[Packed], bool]
    ) -> "Plan | None":
        """The plan that skips padding, if there is one and it `serves` the call."""
        packed = self._kept(
            "packed", self.optimized, lambda graph, _: pack_tokens(graph, mask, shape, arguments)
        )
        if isinstance(packed, str) or not serves(packed):
            return None
        plan = self._kept(("packed plan", PROFILE.get() is None), lambda: packed.graph, Plan)
        return None if isinstance(plan, str) else plan

    def _kept(
        self, name: object, source: Callable[[], Graph | str], make: Callable[[Graph, Target], T]
    ) -> T | str:
        if (key := (name, limits())) not in self._made:
            with interrupts.held(), collecting_rarely():
                self._made[key] = _tried(source, make)
        return self._made[key]  # type: ignore[no-any-return]


def _tried(source: Callable[[], Graph | str], make: Callable[[Graph, Target], T]) -> T | str:
    if (target := best_target()) is None:
        return "generated code is off"
    try:
        return graph if isinstance(graph := source(), str) else make(graph, target)
    except Exception as error:  # whatever stops us, PyTorch can still run the graph
        return f"it could not be lowered: {reason_of(error)}"


class Plan:
    """Call it with the graph's arguments. Calls share nothing, so threads may run it at once."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.target = target
        of_nodes: dict[Node, Sequence[Node | Step]] = {}
        for node in in_bands(graph) if PROFILE.get() is None else graph.nodes:
            interrupts.deliver()
            of_nodes[node] = (
                [node] if isinstance(node, Call) or node.late_sizes else steps_for(node)
            )
        work = [item for items in of_nodes.values() for item in items]
        self.is_native = not any(isinstance(item, Call) for item in work)
        uses = [_buffers_in(item.slots if isinstance(item, Step) else item) for item in work]
        uses.append(_buffers_in(graph.results))
        buffers = dict.fromkeys(buffer for used in uses for buffer in used)

        plain = [b for b in buffers if b.argument is not None and not b.is_packed]
        packed = [b for b in buffers if b.is_packed]
        constants = [b for b in buffers if b.constant is not None]
        by_pytorch = [b for item in work if isinstance(item, Call) for b in item.writes]
        returned = [b for b in uses[-1] if not (b.is_given or b in by_pytorch)]
        memory = Memory([*plain, *packed, *constants, *returned, *by_pytorch], uses)

        self.entries: dict[Any, int] = {
            buffer.argument: memory.entry_of(buffer) for buffer in plain
        }
        self.results = [memory.fetcher(result) for result in graph.results]
        self._plain, self._packed = _picker(plain), _picker(packed)
        self._itemsizes = [buffer.dtype.itemsize for buffer in (*plain, *packed)]
        self._constants = [buffer.constant for buffer in constants]
        growing, recycler = _caches_in(graph.results), Recycler()
        self._allocators = [
            partial(recycler.allocate, n, dtype=b.dtype)
            if b in growing
            else partial(torch.empty, dtype=b.dtype, device="cpu")
            for n, b in enumerate(returned)
        ]
        self._returned_entries = [memory.entry_of(buffer) for buffer in returned]
        self._spare = [None] * len(by_pytorch)
        self._stages: Sequence[tuple[NativeSegment | Fallback | TimedStage, list[int]]]
        if PROFILE.get() is None:
            self._stages = _stages(work, uses, by_pytorch, memory, target)
        else:
            self._stages = [(TimedStage(*each, memory, target), []) for each in of_nodes.items()]
        sizes = memory.arena_size, tuple(memory.sizes)[::-1], tuple(memory.geometries)
        self._sizes = evaluator(sizes, graph.symbols)
        self._elements = evaluator(tuple(b.elements for b in returned), graph.symbols)

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        frame = self.frame(arguments)
        self.execute(frame)
        return [result(frame) for result in self.results]

    def frame(self, arguments: Sequence[Any]) -> Frame:
        threads = team_size()
        arena_size, sizes, geometries = self._sizes(arguments, threads)
        tensors: list[Any] = [None] * FIRST_BUFFER + [*self._plain(arguments)]
        tensors += map(_packed_of, self._packed(arguments))
        tensors += self._constants
        tensors += map(call, self._allocators, self._elements(arguments, threads))
        addresses = [*map(Tensor.data_ptr, tensors[FIRST_BUFFER:])]
        self._require_memory(tensors[FIRST_BUFFER:], addresses)
        table = np.array(
            [*[0] * FIRST_BUFFER, *addresses, *[0] * len(self._spare), *sizes], np.int64
        )
        return Frame(threads, arena_size, table, tensors + self._spare, geometries)

    def refit(self, frame: Frame, arguments: Sequence[Any], changed: Iterable[int]) -> None:
        """Make a used frame serve a call in which only these tensors and the sizes are new."""
        frame.threads = threads = team_size()
        frame.arena_size, sizes, frame.geometries = self._sizes(arguments, threads)
        frame.table[len(frame.tensors) :] = sizes
        for place in filter(self.entries.__contains__, changed):
            frame.hold(self.entries[place], arguments[place])
        results = map(call, self._allocators, self._elements(arguments, threads))
        for entry, result in zip(self._returned_entries, results, strict=True):
            frame.hold(entry, result)

    def _require_memory(self, tensors: Sequence[Tensor], addresses: Sequence[int]) -> None:
        """As in `has_address`: of a tensor whose storage was freed, only the offset is left."""
        if min(addresses, default=_BEYOND_OFFSETS) >= _BEYOND_OFFSETS:
            return
        offsets = map(mul, map(Tensor.storage_offset, tensors), self._itemsizes)
        for tensor in compress(tensors, map(eq, addresses, offsets)):
            require_memory("input or weight of a compiled model", tensor)

    def execute(self, frame: Frame) -> None:
        frame.arena = arena.borrow(frame.arena_size)
        frame.table[ARENA] = frame.arena.address
        is_explained = RECORDING.get() is not None
        for stage, finished in self._stages:
            if is_explained:
                for choice in stage.choices(frame):
                    record(choice)
            stage(frame)
            for entry in finished:
                frame.tensors[entry] = None
        arena.give_back(frame.arena)


def _buffers_in(value: Any) -> list[Buffer]:
    return list(dict.fromkeys(view.buffer for view in views_in(value)))


def _caches_in(results: Any) -> set[Buffer]:
    """Keys and values come in pairs of `[batch, heads, positions, depth]`. The positions vary."""
    caches = {
        view.buffer
        for view in views_in(results)
        if len(view.shape) == 4 and [isinstance(x, int) for x in view.shape[2:]] == [False, True]
    }
    return caches if len(caches) > 1 else set()


def _picker(buffers: Sequence[Buffer]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    places: list[Any] = [buffer.argument for buffer in buffers]
    return itemgetter(*places) if len(places) > 1 else lambda values: [values[n] for n in places]


def _stages(
    work: Sequence[Node | Step],
    uses: Sequence[Sequence[Buffer]],
    by_pytorch: Sequence[Buffer],
    memory: Memory,
    target: Target,
) -> list[tuple[NativeSegment | Fallback, list[int]]]:
    """Each stage, with the entries of PyTorch's results that are no longer needed after it."""
    last_use = {buffer: time for time, used in enumerate(uses) for buffer in used}
    expiring: list[list[int]] = [[] for _ in uses]
    for buffer in by_pytorch:
        expiring[last_use[buffer]].append(memory.entry_of(buffer))
    stages: list[tuple[NativeSegment | Fallback, list[int]]] = []
    for _, run in groupby(enumerate(work), lambda x: x[0] if isinstance(x[1], Call) else -1):
        times, items = zip(*run, strict=True)
        is_native = not isinstance(items[0], Call)
        stage = NativeSegment(items, memory, target) if is_native else Fallback(items[0], memory)
        stages.append((stage, [entry for time in times for entry in expiring[time]]))
    return stages
