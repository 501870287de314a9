"""Compiling any module, by way of TorchDynamo."""

from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from bitlathe.compat.dynamo import supervised
from bitlathe.compat.torch import call_eagerly
from bitlathe.dispatch import record
from bitlathe.graph import interrupts
from bitlathe.graph.adapters import ScalesForDynamo
from bitlathe.graph.backend import backend
from bitlathe.graph.eager import eager_choice, reason_of
from bitlathe.kernels.requirements import F32_OR_HALF
from bitlathe.nn._recurrent_stack import FusedRecurrence

# The frames that Dynamo has failed on during the call in progress, and why.
_FAILURES: ContextVar[dict[CodeType, str]] = ContextVar("failures")


def _call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return call_eagerly(module, *args, **kwargs)


def _call_fusing(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Dynamo would unroll torch's own recurrent modules, and trace again for every length."""
    with FusedRecurrence():
        return call_eagerly(module, *args, **kwargs)


def _torchs_recurrent_layers(model: nn.Module) -> list[nn.Module]:
    layers = (each for each in model.modules() if isinstance(each, nn.RNNBase | nn.RNNCellBase))
    return [layer for layer in layers if not type(layer).__module__.startswith("bitlathe.")]


def _has_a_kernel(layer: nn.Module) -> bool:
    return all(x.is_cpu and x.dtype in F32_OR_HALF.allowed for x in layer.parameters())


class DynamoCall:
    """A frame that Dynamo fails on runs eagerly where it stands, so no part runs twice."""

    def __init__(self, module: nn.Module, most_graphs: int, *, generates: bool) -> None:
        self._module, self._scales = module, ScalesForDynamo(module)
        self._hopeless: dict[CodeType, str] = {}
        recurrent = _torchs_recurrent_layers(module)
        allows_rnn = all(map(_has_a_kernel, recurrent))
        call = _call_fusing if recurrent and allows_rnn else _call
        # Dynamo keeps a few graphs for each code object, so every model needs one of its own.
        own = FunctionType(call.__code__.replace(co_name=f"call_{id(self)}"), globals())
        self._traced = supervised(
            own,
            backend,
            self._supervise,
            dynamic=generates or None,
            specialize_float=True,
            automatic_dynamic_shapes=not generates,  # each cache would get a length of its own
            skip_nnmodule_hook_guards=False,
            allow_rnn=allows_rnn,
            recompile_limit=most_graphs,
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        token = _FAILURES.set(failures := dict[CodeType, str]())
        try:
            with self._scales.during():
                output = self._traced(self._module, *args, **kwargs)
        finally:
            _FAILURES.reset(token)
        self._hopeless |= failures  # the model did not object, so the input was not to blame
        return output

    def _supervise(self, code: CodeType, compile_frame: Callable[[], Any]) -> Any:
        if (reason := self._hopeless.get(code)) is None:
            with interrupts.held():
                try:
                    return compile_frame()
                except Exception as error:  # if the input is bad, the model words that better
                    reason = _FAILURES.get({})[code] = reason_of(error)
        record(eager_choice("a part of the model", reason))
        return None
