"""The back end that TorchDynamo calls: `torch.compile(model, backend="bitlathe")`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from bitlathe.dispatch import Choice, best_target, record
from bitlathe.dispatch.isa import REFERENCE, limits
from bitlathe.graph.lowering import lower
from bitlathe.graph.nodes import Graph
from bitlathe.graph.passes import optimize
from bitlathe.graph.plan import Plan
from bitlathe.graph.trace import trace
from bitlathe.graph.watching import note_run

Runner = Callable[..., Any]


def backend(module: fx.GraphModule, inputs: Sequence[Any], *, grows_caches: bool = False) -> Runner:
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
        return _eager(module, "gradients are on")
    if reason := _changes_mode(module):
        return _eager(module, reason)
    try:
        graph = _traced(module, grows_caches)
    except Exception as error:  # whatever stops the tracer, PyTorch can still run the graph
        return _eager(module, str(error).partition("\n")[0] or repr(error))
    runners: dict[object, Runner] = {}

    def run(*arguments: Any) -> Any:
        if (key := limits()) not in runners:
            target = best_target()
            off = _eager(module, "generated code is off")
            runners[key] = off if target is None else Plan(optimize(lower(graph)), target)
        return runners[key](*arguments)

    return run


def _traced(module: fx.GraphModule, grows_caches: bool) -> Graph:
    try:
        return trace(module, rearranges=True, grows_caches=grows_caches)
    except Exception:  # the model may rely on PyTorch's strides, as `view` does
        return trace(module, rearranges=False, grows_caches=False)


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
        note_run(None)
        return module.forward(*arguments)

    return run
