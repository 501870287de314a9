"""One graph of a library's model, from running a copy of the model on fake tensors."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe.compat.collector import collecting_rarely
from bitlathe.compat.dynamo import FakeTensorMode, ShapeEnv, new_size
from bitlathe.dispatch import Choice, record
from bitlathe.graph.chance import without_chance
from bitlathe.graph.eager import reason_of, tell
from bitlathe.graph.inputs import Inputs
from bitlathe.graph.nodes import Graph
from bitlathe.graph.passes.padding import Packed
from bitlathe.graph.plan import Planner
from bitlathe.graph.ragged import MASK, Ragged, is_token_mask
from bitlathe.graph.recorder import Recorder, UntraceableError, trace
from bitlathe.graph.saved import UnsavableError, store
from bitlathe.graph.saved.encoding import decoded, encoded
from bitlathe.graph.saved.keys import key_of
from bitlathe.graph.sizes import Size, evaluator
from bitlathe.graph.snapshots import Snapshot
from bitlathe.graph.specs import Flattener, Spec, unflattened
from bitlathe.jit.quotas import PLANS
from bitlathe.kernels.axes import contiguous_strides

_SAVED_VARIANTS = 4  # of one kind of call, for sizes on which the model takes different branches


class ModelChangedError(UntraceableError):
    pass


@dataclass(frozen=True)
class _Findings:
    """What a trace tells besides its graph."""

    after: Spec  # of the arguments afterwards, paired with the output
    writes: bool  # into an argument
    mask: tuple[int, tuple[Size, ...]] | None  # which argument marks real tokens, and its shape
    conditions: tuple[Any, ...]
    symbols: dict[Any, int]


class Traced:
    """Its arguments are the weights, the input tensors, and the sizes left open.

    It reads the graph from disk if an earlier process has traced the same code on like inputs.
    """

    @collecting_rarely()
    def __init__(self, model: Snapshot, inputs: Inputs, varying: set[int]) -> None:
        # Open sizes that are equal, and on the same axis, are taken to stay so.
        firsts: dict[Hashable, int] = {}
        self._fixed: list[int | None] = list(inputs.sizes)
        self._leaders = list(range(len(inputs.sizes)))
        for place, ((_, axis), size) in enumerate(zip(inputs.axes(), inputs.sizes, strict=True)):
            if place in varying and size > 1:
                self._fixed[place] = None
                self._leaders[place] = firsts.setdefault((axis, size), place)
        self._open = list(firsts.values())
        self._tensors = len(model.weights) + len(inputs.tensors)

        self.key = ""  # under which it is saved, if it is
        for key in self._keys(model, inputs):
            self.key = key
            if not self._read(key):
                break
            if self.arguments(model.weights, inputs) is not None:
                return
        graph, findings = self._trace(model, inputs)
        self._adopt(findings, Planner(lambda: graph))
        if self.key:
            self._write(self.key, graph)

    def arguments(self, weights: Sequence[Tensor], inputs: Inputs) -> list[Any] | None:
        """None if it was not traced for these sizes."""
        if not self._has_sizes_like(inputs.sizes):
            return None
        arguments = [*weights, *inputs.tensors, *(inputs.sizes[place] for place in self._open)]
        return arguments if all(self._assumed(arguments, 1)) else None

    def run_packed(self, arguments: list[Any], zeros_will_do: bool) -> Sequence[Any] | None:
        """Its results with no work on padding. None if that would change them, or gain nothing."""
        mask = self._findings.mask
        if mask is None or (ragged := Ragged.of(arguments[mask[0]])) is None:
            return None

        def serves(packed: Packed) -> bool:
            reads_padding = packed.reads_first_token and ragged.is_padded_on_the_left
            return not reads_padding and (zeros_will_do or not packed.returns_padding)

        if (plan := self.plan.packed(*mask, len(arguments), serves)) is None:
            return None
        problem = f"{ragged.tokens} real tokens of {ragged.numbers.numel()}"
        record(Choice("padding", "padding.skipped", plan.target.name, problem))
        return plan(*arguments, *ragged)

    def open_sizes(self, tensors: Sequence[Tensor]) -> list[int] | None:
        """The last arguments, for dense tensors like those traced. Here an open size may be 1.

        Tracers assume at least 2 only so that they can tell what broadcasts. The graph holds for 1
        as well, provided that the model's shortcuts for that size do not change its results.
        """
        sizes = [size for tensor in tensors for size in tensor.shape]
        if not self._has_sizes_like(sizes) or 0 in sizes:
            return None
        own = [sizes[place] for place in self._open]
        assumed = self._assumed([None] * self._tensors + [max(size, 2) for size in own], 1)
        return own if all(assumed) else None

    def output(self, inputs: Inputs, results: Sequence[Any]) -> Any:
        """It also brings the objects among the arguments up to date, such as a cache."""
        return unflattened(self._findings.after, [*inputs.leaves, *results], inputs.holders)[1]

    def _has_sizes_like(self, sizes: list[int]) -> bool:
        expected = zip(self._fixed, self._leaders, strict=True)
        return sizes == [sizes[leader] if size is None else size for size, leader in expected]

    def _adopt(self, findings: _Findings, planner: Planner) -> None:
        self._findings, self.writes, self.plan = findings, findings.writes, planner
        self._assumed = evaluator(findings.conditions, findings.symbols)

    def _trace(self, model: Snapshot, inputs: Inputs) -> tuple[Graph, _Findings]:
        environment = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        symbols = {n: new_size(environment, f"size{n}", inputs.sizes[n]) for n in self._open}
        sizes = (symbols.get(leader, inputs.sizes[leader]) for leader in self._leaders)
        with torch.inference_mode(False), FakeTensorMode(shape_env=environment):
            leaves = inputs.resized(sizes)
        found: list[Any] = []

        def program(recorder: Recorder, arguments: list[Any]) -> list[Any]:
            tensors = iter(arguments[len(model.weights) :])
            given = [next(tensors) if isinstance(x, Tensor) else x for x in leaves]
            call = unflattened(inputs.spec, given)
            mask = call[1].get(MASK)
            after, results = _run(recorder, unflattened(model.spec, arguments), call)
            view = recorder.describe(mask) if is_token_mask(mask) else None
            writes = any(x.is_given and x.is_mutated for x in recorder.buffers.values())
            found[:] = after, writes, view and (view.buffer.argument, view.shape)
            return results

        examples = [*model.weights, *(x for x in leaves if isinstance(x, Tensor))]
        graph = without_chance(lambda: trace(program, [*examples, *symbols.values()]))
        after, writes, mask = found
        return graph, _Findings(after, writes, mask, graph.conditions, graph.symbols)

    def _keys(self, model: Snapshot, inputs: Inputs) -> list[str]:
        if not PLANS.most_bytes():
            return []
        try:
            key = key_of(model.classes, model.kind, inputs.kind, self._fixed, self._leaders)
        except (UnsavableError, OSError) as error:
            tell(f"its graph will not be saved: {reason_of(error)}")
            return []
        return [f"{key}{variant}" for variant in range(_SAVED_VARIANTS)]

    def _read(self, key: str) -> bool:
        """The graph as it was traced is needed only if the instruction set is limited later."""
        try:
            if (text := store.read(key)) is None:
                return False
            lowered, recorded = text.split("\n")
            findings, optimized = decoded(lowered)
            self._adopt(findings, Planner(cache(partial(decoded, recorded)), optimized))
        except Exception as error:  # whatever is wrong with it, it can be traced again
            tell(f"its saved graph cannot be read: {reason_of(error)}")
            return False
        return True

    def _write(self, key: str, graph: Graph) -> None:
        try:
            if not isinstance(optimized := self.plan.optimized(), str):
                store.write(key, f"{encoded((self._findings, optimized))}\n{encoded(graph)}")
        except UnsavableError as error:
            tell(f"its graph will not be saved: {reason_of(error)}")


def _run(recorder: Recorder, model: nn.Module, call: Any) -> tuple[Spec, list[Any]]:
    """The spec of the arguments afterwards, paired with the output, and its new leaves."""
    state, flattener = Flattener(), Flattener(with_integers=True)
    before, _ = state.spec_of(model), flattener.spec_of(call)
    given, (args, kwargs) = len(flattener.leaves), call
    after = flattener.spec_of((call, model(*args, **kwargs)))
    if state.spec_of(model) != before:
        raise ModelChangedError("a call changes the model")
    results = flattener.leaves[given:]
    if recorder.has_rearranged:
        results = [
            recorder.restrided(x, contiguous_strides(x.shape)) if isinstance(x, Tensor) else x
            for x in results
        ]
    return after, results
