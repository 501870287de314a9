"""One graph of a library's model, from running a copy of the model on fake tensors."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe.compat.dynamo import FakeTensorMode, ShapeEnv, new_size
from bitlathe.dispatch import Choice, record
from bitlathe.graph.chance import without_chance
from bitlathe.graph.inputs import Inputs
from bitlathe.graph.outlines import Form, Outline, built
from bitlathe.graph.passes.padding import Packed
from bitlathe.graph.plan import Planner
from bitlathe.graph.ragged import MASK, Ragged, is_token_mask
from bitlathe.graph.recorder import Recorder, UntraceableError, trace
from bitlathe.graph.sizes import evaluator
from bitlathe.graph.snapshots import Snapshot
from bitlathe.kernels.axes import contiguous_strides


class ModelChangedError(UntraceableError):
    pass


class Traced:
    """Its arguments are the weights, the input tensors, and the sizes left open."""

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

        environment = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        symbols = {
            place: new_size(environment, f"size{place}", inputs.sizes[place])
            for place in self._open
        }
        sizes = (symbols.get(leader, inputs.sizes[leader]) for leader in self._leaders)
        with torch.inference_mode(False), FakeTensorMode(shape_env=environment):
            leaves = inputs.resized(sizes)

        def program(recorder: Recorder, arguments: list[Any]) -> list[Any]:
            tensors = iter(arguments[len(model.weights) :])
            given = [next(tensors) if isinstance(x, Tensor) else x for x in leaves]
            call = built(inputs.form, given)
            mask = call[1].get(MASK)
            self._mask = recorder.describe(mask) if is_token_mask(mask) else None
            self._after, results = _run(recorder, built(model.form, arguments), call)
            self.writes = any(x.is_given and x.is_mutated for x in recorder.buffers.values())
            return results

        examples = [*model.weights, *(x for x in leaves if isinstance(x, Tensor))]
        self._tensors = len(examples)
        examples += symbols.values()
        graph = without_chance(lambda: trace(program, examples))
        self.plan, self._assumed = Planner(graph), evaluator(graph.conditions, graph.symbols)

    def arguments(self, weights: Sequence[Tensor], inputs: Inputs) -> list[Any] | None:
        """None if it was not traced for these sizes."""
        if not self._has_sizes_like(inputs.sizes):
            return None
        arguments = [*weights, *inputs.tensors, *(inputs.sizes[place] for place in self._open)]
        return arguments if all(self._assumed(arguments, 1)) else None

    def run_packed(
        self, arguments: list[Any], mask: Any, zeros_will_do: bool
    ) -> Sequence[Any] | None:
        """Its results with no work on padding. None if that would change them, or gain nothing."""
        if self._mask is None or (ragged := Ragged.of(mask)) is None:
            return None

        def serves(packed: Packed) -> bool:
            reads_padding = packed.reads_first_token and ragged.is_padded_on_the_left
            return not reads_padding and (zeros_will_do or not packed.returns_padding)

        plan = self.plan.packed(self._mask, len(arguments), serves)
        if plan is None:
            return None
        problem = f"{ragged.tokens} real tokens of {mask.numel()}"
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

    def _has_sizes_like(self, sizes: list[int]) -> bool:
        expected = zip(self._fixed, self._leaders, strict=True)
        return sizes == [sizes[leader] if size is None else size for size, leader in expected]

    def output(self, inputs: Inputs, results: Sequence[Any]) -> Any:
        """It also brings the objects among the arguments up to date, such as a cache."""
        return built(self._after, [*inputs.leaves, *results], inputs.holders)[1]


def _run(recorder: Recorder, model: nn.Module, call: Any) -> tuple[Form, list[Any]]:
    """The form of the arguments afterwards, paired with the output, and its new leaves."""
    state, outline = Outline(), Outline(with_integers=True)
    before, _ = state.form_of(model), outline.form_of(call)
    given, (args, kwargs) = len(outline.leaves), call
    after = outline.form_of((call, model(*args, **kwargs)))
    if state.form_of(model) != before:
        raise ModelChangedError("a call changes the model")
    results = outline.leaves[given:]
    if recorder.has_rearranged:
        results = [
            recorder.restrided(x, contiguous_strides(x.shape)) if isinstance(x, Tensor) else x
            for x in results
        ]
    return after, results
