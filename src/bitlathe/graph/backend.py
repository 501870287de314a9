"""The back end that TorchDynamo calls: `torch.compile(model, backend="bitlathe")`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from bitlathe.dispatch import Choice, record
from bitlathe.dispatch.isa import REFERENCE
from bitlathe.graph.plan import planner
from bitlathe.graph.recorder import Recorder, trace

Runner = Callable[..., Any]


def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Runner:
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
        return _eager(module, "gradients are on")
    if reason := _changes_mode(module):
        return _eager(module, reason)
    examples = [_example(node) for node in module.graph.find_nodes(op="placeholder")]
    try:
        plan = planner(trace(partial(_run, module), examples))
    except Exception as error:  # whatever stops the tracer, PyTorch can still run the graph
        return _eager(module, str(error).partition("\n")[0] or repr(error))
    off = _eager(module, "generated code is off")
    return lambda *arguments: (plan() or off)(*arguments)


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
        result = super().run_node(n)
        if n.args and isinstance(source := n.args[0], fx.Node):
            ours = self.env[source], result
            if _are_aliases(*ours) != _are_aliases(_example(source), example):
                self._recorder.estranged.update(x.untyped_storage() for x in ours)
        return result


def _example(node: Any) -> Any:
    """What Dynamo computed for it."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _are_aliases(a: Any, b: Any) -> bool:
    return type(a) is type(b) is FakeTensor and a.untyped_storage() is b.untyped_storage()


def _changes_mode(module: fx.GraphModule) -> str | None:
    """A plan is arithmetic only: it would leave torch's modes as it found them."""
    switches = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if any(node.args[0] for node in switches) or (switches and torch.is_grad_enabled()):
        return "it switches gradients"
    return "autocast is on" if torch._C._is_any_autocast_enabled() else None


def _eager(module: fx.GraphModule, reason: str) -> Runner:
    choice = Choice("plan", "pytorch", REFERENCE, "a whole graph", {"plan.native": reason})

    def run(*arguments: Any) -> Any:
        record(choice)
        return module.forward(*arguments)

    return run
