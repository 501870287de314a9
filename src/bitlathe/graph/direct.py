"""Compiling a library's model without TorchDynamo, which takes four times as long to read it.

That is sound where the code is known to depend on nothing but the modules' attributes and the
arguments, so a call has only to check those, and that nobody has replaced a part of the code.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from bitlathe.compat.dynamo import NEEDS_DATA, compile_lock
from bitlathe.compat.torch import call_eagerly
from bitlathe.dispatch import record
from bitlathe.graph import interrupts
from bitlathe.graph.eager import eager_choice, reason_of, tell
from bitlathe.graph.inputs import Inputs
from bitlathe.graph.ragged import PADDING_IS_UNREAD
from bitlathe.graph.recorder import UntraceableError
from bitlathe.graph.snapshots import Snapshot
from bitlathe.graph.specs import ForeignError
from bitlathe.graph.traced import ModelChangedError, Traced

Caller = Callable[..., Any]

_MOST_STATES = 8  # of one model; Dynamo minds only the attributes that a call reads
# The model branches on its data or changes itself, which Dynamo can serve.
_BEYOND_TRACING = (*NEEDS_DATA, ForeignError, UntraceableError)


@dataclass
class _Family:
    """The graphs for calls that differ only in their sizes."""

    first_sizes: list[int]
    varying: set[int]
    graphs: list[Traced] = field(default_factory=list)
    is_declined: bool = False

    def serving(self, model: Snapshot, inputs: Inputs) -> tuple[Traced, list[Any]] | None:
        """The graph for these sizes, and its arguments."""
        for traced in self.graphs:
            if (arguments := traced.arguments(model.weights, inputs)) is not None:
                return traced, arguments
        return None

    def extend(self, model: Snapshot, inputs: Inputs) -> None:
        """Add a graph for these sizes, which leaves open all that have varied."""
        pairs = enumerate(zip(inputs.sizes, self.first_sizes, strict=True))
        varying = self.varying | {place for place, (size, first) in pairs if size != first}
        self.graphs.append(Traced(model, inputs, varying))
        self.varying = varying


class DirectCall:
    """Calls the model's plans, or else `fallback`."""

    def __init__(
        self,
        model: nn.Module,
        registries: list[dict[str, Any]],
        fallback: Caller,
        most_graphs: int,
        *,
        generates: bool,
    ) -> None:
        self._model, self._registries = model, registries
        self._fallback, self._generates = fallback, generates
        self._graphs, self._most_graphs, self._has_given_up = 0, most_graphs, False
        self._has_settled = False
        self.skips_padding = False  # even where the model returns it, as zeros
        self._by_model: dict[Hashable, dict[Hashable, _Family]] = {}
        self._seen: tuple[Snapshot, dict[Hashable, _Family]] | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._has_given_up:
            return self._fallback(*args, **kwargs)
        model, families = self._look()
        if model.objection or (inputs := Inputs.of(args, kwargs)) is None:
            return self._fallback(*args, **kwargs)
        if (family := families.get(inputs.kind)) is None:
            new = _Family(inputs.sizes, inputs.lengths(generates=self._generates))
            family = families.setdefault(inputs.kind, new)
        serving = family.serving(model, inputs)
        if serving is None and not family.is_declined:
            error = self._trace(model, inputs, family)
            if isinstance(error, ModelChangedError) and not self._has_settled:
                # It may only set itself up, as transformers adds hooks to collect hidden states.
                self._has_settled = True
                return self._eagerly(reason_of(error), args, kwargs)
            if error is not None and not isinstance(error, _BEYOND_TRACING):
                output = self._eagerly(reason_of(error), args, kwargs)  # it words bad input best
                family.is_declined = True
                return output
            serving = family.serving(model, inputs)
            family.is_declined = serving is None
            self._has_given_up |= not self._graphs  # it may well change with every call
        if serving is None:
            return self._fallback(*args, **kwargs)
        traced, arguments = serving
        if traced.writes and inputs.has_copies:
            return self._eagerly("it writes into an argument that is not dense", args, kwargs)
        zeros_will_do = self.skips_padding or PADDING_IS_UNREAD.get()
        if (results := traced.run_packed(arguments, zeros_will_do)) is None:
            if isinstance(plan := traced.plan(), str):
                return self._eagerly(plan, args, kwargs)
            results = plan(*arguments)
        return traced.output(inputs, results)

    def _eagerly(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        record(eager_choice("the whole model", reason))
        return call_eagerly(self._model, *args, **kwargs)

    def _look(self) -> tuple[Snapshot, dict[Hashable, _Family]]:
        if self._seen is None or not self._seen[0].is_current():
            model = Snapshot(self._model, self._registries)
            self._seen = model, self._by_model.setdefault(model.kind, {})
            self._has_given_up |= len(self._by_model) > _MOST_STATES
            if model.objection:
                _tell(model.objection)
        return self._seen

    def _trace(self, model: Snapshot, inputs: Inputs, family: _Family) -> Exception | None:
        """Try to add a graph. The error may be the model's own, for a bad input."""
        with compile_lock, interrupts.held():  # another thread may be tracing the same graph
            try:
                if self._graphs < self._most_graphs and not family.serving(model, inputs):
                    family.extend(model, inputs)
                    self._graphs += 1
            except Exception as error:
                _tell(reason_of(error))
                return error
        return None


def _tell(reason: str) -> None:
    tell(f"TorchDynamo will trace it: {reason}")
