"""The back end that TorchDynamo calls: `torch.compile(model, backend="bitlathe")`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from bitlathe.compat.dynamo import SET_GRAD_ENABLED, FakeTensor, guard_scalar
from bitlathe.compat.torch import is_any_autocast_enabled
from bitlathe.dispatch import record
from bitlathe.graph import interrupts
from bitlathe.graph.eager import eager_choice, reason_of
from bitlathe.graph.plan import Planner
from bitlathe.graph.recorder import Recorder, trace

Runner = Callable[..., Any]


def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Runner:
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
        return _eager(module, "gradients are on")
    if reason := _changes_mode(module):
        return _eager(module, reason)
    examples = [_example(node) for node in module.graph.find_nodes(op="placeholder")]
    try:
        with interrupts.held():
            graph = trace(partial(_run, module), examples)
    except Exception as error:  # whatever stops the tracer, PyTorch can still run the graph
        return _eager(module, reason_of(error))
    planner = Planner(lambda: graph)

    def run(*arguments: Any) -> Any:
        plan = planner()
        return (_eager(module, plan) if isinstance(plan, str) else plan)(*arguments)

    return run


def _run(module: fx.GraphModule, recorder: Recorder, arguments: list[Any]) -> list[Any]:
    """Its results, with the strides that PyTorch would have given them."""
    results = _Interpreter(module, recorder).run(*arguments)
    nodes: Any = module.graph.output_node().args[0]
    return [
        recorder.restrided(result, example.stride())
        if isinstance(result, FakeTensor) and isinstance(example, Tensor)
        else result
        for result, example in zip(results, map(_example, nodes), strict=True)
    ]


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, recorder: Recorder) -> None:
        super().__init__(module)
        self._recorder = recorder

    def run_node(self, n: fx.Node) -> Any:
        example = _example(n)
        if n.target == "item" and isinstance(example, torch.SymFloat):
            return guard_scalar(example)  # a Python float that Dynamo passes as a tensor
        self._recorder.passed_through = None
        result = super().run_node(n)
        if n.args and isinstance(source := n.args[0], fx.Node):
            ours = self.env[source], result
            # Dynamo takes a dropout that drops nothing for a copy. The recorder knows better.
            is_known = result is self._recorder.passed_through
            if not is_known and _are_aliases(*ours) != _are_aliases(_example(source), example):
                self._recorder.aliasing_changed.update(x.untyped_storage() for x in ours)
        return result


def _example(node: Any) -> Any:
    """What Dynamo computed for it."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _are_aliases(a: Any, b: Any) -> bool:
    return type(a) is type(b) is FakeTensor and a.untyped_storage() is b.untyped_storage()


def _changes_mode(module: fx.GraphModule) -> str | None:
    """A plan is arithmetic only: it would leave torch's modes as it found them."""
    switches = module.graph.find_nodes(op="call_function", target=SET_GRAD_ENABLED)
    if any(node.args[0] for node in switches) or (switches and torch.is_grad_enabled()):
        return "it switches gradients"
    return "autocast is on" if is_any_autocast_enabled() else None


def _eager(module: fx.GraphModule, reason: str) -> Runner:
    choice = eager_choice("a whole graph", reason)

    def run(*arguments: Any) -> Any:
        record(choice)
        return module.forward(*arguments)

    return run
