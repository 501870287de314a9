"""Tracing a library's model without TorchDynamo, which takes five times as long.

A copy of the model simply runs on fake tensors. That is sound where the code is known to depend on
nothing but the modules' attributes and the arguments, so those are all that a call has to check.
"""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import ConstantSource
from torch._prims_common import make_contiguous_strides_for
from torch._subclasses import FakeTensorMode, fake_tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from bitlathe.graph.inputs import Inputs
from bitlathe.graph.outlines import ForeignError, Form, Outline, built
from bitlathe.graph.plan import planner
from bitlathe.graph.recorder import Recorder, UntraceableError, trace
from bitlathe.graph.sizes import evaluator
from bitlathe.graph.snapshots import Snapshot
from bitlathe.jit.settings import verbose

Caller = Callable[[tuple[Any, ...], dict[str, Any]], Any]

# The model branches on its data or changes itself, which Dynamo can serve.
_BEYOND_TRACING = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    ForeignError,
    UntraceableError,
)


class _Traced:
    """One graph. Its arguments are the weights, the input tensors, and the sizes left open."""

    def __init__(self, model: Snapshot, inputs: Inputs, varying: set[int], grows: bool) -> None:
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
        symbols = {place: _symbol(environment, place, inputs.sizes[place]) for place in self._open}
        sizes = (symbols.get(leader, inputs.sizes[leader]) for leader in self._leaders)
        orders, leaves = iter(inputs.orders), list[Any]()
        with torch.inference_mode(False), FakeTensorMode(shape_env=environment):
            for leaf in inputs.leaves:
                if isinstance(leaf, int):
                    leaves.append(next(sizes))
                else:
                    shape = [next(sizes) for _ in leaf.shape]
                    leaves.append(torch.empty_permuted(shape, next(orders), dtype=leaf.dtype))

        def program(recorder: Recorder, arguments: list[Any]) -> list[Any]:
            tensors = iter(arguments[len(model.weights) :])
            given = [next(tensors) if isinstance(x, Tensor) else x for x in leaves]
            call = built(inputs.form, given)
            self._after, results = _run(recorder, built(model.form, arguments), call)
            self.writes = any(x.is_given and x.is_mutated for x in recorder.buffers.values())
            return results

        examples = [*model.weights, *(x for x in leaves if isinstance(x, Tensor))]
        with _compiling():
            graph = trace(program, [*examples, *symbols.values()], grows_caches=grows)
        self.plan, self._assumed = planner(graph), evaluator(graph.conditions, graph.symbols)

    def arguments(self, weights: Sequence[Tensor], inputs: Inputs) -> list[Any] | None:
        """None if it was not traced for these sizes."""
        sizes, expected = inputs.sizes, zip(self._fixed, self._leaders, strict=True)
        if sizes != [sizes[leader] if size is None else size for size, leader in expected]:
            return None
        arguments = [*weights, *inputs.tensors, *(sizes[place] for place in self._open)]
        return arguments if all(self._assumed(arguments, 1)) else None

    def output(self, inputs: Inputs, results: Sequence[Any]) -> Any:
        """It also brings the objects among the arguments up to date, such as a cache."""
        return built(self._after, [*inputs.leaves, *results], inputs.holders)[1]


def _symbol(environment: ShapeEnv, place: int, size: int) -> Any:
    symbol = environment.create_symbol(size, ConstantSource(f"size{place}"), DimDynamic.DYNAMIC)
    return environment.create_symintnode(symbol, hint=size)


def _run(recorder: Recorder, model: nn.Module, call: Any) -> tuple[Form, list[Any]]:
    """The form of the arguments afterwards, paired with the output, and its new leaves."""
    state, outline = Outline(), Outline(with_integers=True)
    before, _ = state.form_of(model), outline.form_of(call)
    given, (args, kwargs) = len(outline.leaves), call
    after = outline.form_of((call, model(*args, **kwargs)))
    if state.form_of(model) != before:
        raise UntraceableError("a call changes the model")
    results = outline.leaves[given:]
    if recorder.has_rearranged_images:
        results = [
            recorder.restrided(x, make_contiguous_strides_for(x.shape))
            if isinstance(x, Tensor)
            else x
            for x in results
        ]
    return after, results


@contextmanager
def _compiling() -> Iterator[None]:
    """As under Dynamo, `torch.compiler.is_compiling()` keeps libraries from looking at data."""
    with compile_lock:
        before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
        fake_tensor.log.addFilter(quiet := lambda _: False)  # it logs each error that it raises
        try:
            yield
        finally:
            fake_tensor.log.removeFilter(quiet)
            torch.compiler._is_compiling_flag = before


@dataclass
class _Family:
    """The graphs for calls that differ only in their sizes."""

    first_sizes: list[int]
    varying: set[int]
    graphs: list[_Traced] = field(default_factory=list)
    is_declined: bool = False

    def serving(self, model: Snapshot, inputs: Inputs) -> tuple[_Traced, list[Any]] | None:
        """The graph for these sizes, and its arguments."""
        for traced in self.graphs:
            if (arguments := traced.arguments(model.weights, inputs)) is not None:
                return traced, arguments
        return None


class DirectCall:
    def __init__(self, model: nn.Module, most_graphs: int, *, generates: bool) -> None:
        self._model, self._graphs_left, self._generates = model, most_graphs, generates
        self._by_model: dict[Hashable, dict[Hashable, _Family]] = {}
        self._has_traced = self._has_given_up = False
        self._look()

    def _look(self) -> None:
        snapshot = Snapshot(self._model)
        self._seen = snapshot, self._by_model.setdefault(snapshot.kind, {})
        if snapshot.objection:
            _tell(snapshot.objection)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any], otherwise: Caller) -> Any:
        if self._has_given_up:
            return otherwise(args, kwargs)
        if not self._seen[0].is_current():
            self._look()
        model, families = self._seen
        if model.objection or (inputs := Inputs.of(args, kwargs)) is None:
            return otherwise(args, kwargs)
        key = inputs.kind, torch.get_default_dtype()
        if (family := families.get(key)) is None:
            varying = inputs.lengths() if self._generates else set()
            family = families[key] = _Family(inputs.sizes, varying)
        serving = family.serving(model, inputs)
        if serving is None and self._graphs_left and not family.is_declined:
            failure = self._trace(model, inputs, family)
            if failure is not None and not issubclass(failure, _BEYOND_TRACING):
                output = self._model._call_impl(*args, **kwargs)  # it words bad input best
                family.is_declined = True
                return output
            serving = family.serving(model, inputs)
            family.is_declined = serving is None
            self._has_traced |= serving is not None
            self._has_given_up = not self._has_traced  # it may change with every call
        if serving is None:
            return otherwise(args, kwargs)
        traced, arguments = serving
        if (plan := traced.plan()) is None or (traced.writes and inputs.has_copies):
            return self._model._call_impl(*args, **kwargs)
        return traced.output(inputs, plan(*arguments))

    def _trace(self, model: Snapshot, inputs: Inputs, family: _Family) -> type[Exception] | None:
        """Add a graph to the family, or tell what stopped that."""
        pairs = enumerate(zip(inputs.sizes, family.first_sizes, strict=True))
        varying = family.varying | {place for place, (size, first) in pairs if size != first}
        try:
            family.graphs.append(_Traced(model, inputs, varying, self._generates))
        except Exception as error:
            _tell(str(error).partition("\n")[0] or repr(error))
            return type(error)
        family.varying, self._graphs_left = varying, self._graphs_left - 1
        return None


def _tell(reason: str) -> None:
    if verbose():
        print(f"bitlathe: TorchDynamo will trace this model: {reason}", file=sys.stderr)
