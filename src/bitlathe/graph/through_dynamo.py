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

# The frames that Dynamo has failed on during the call in progress, and why.
_FAILURES: ContextVar[dict[CodeType, str]] = ContextVar("failures")


def _call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return call_eagerly(module, *args, **kwargs)


def _is_one_operator(module: nn.Module) -> bool:
    """Dynamo would unroll torch's own recurrent modules, and trace again for every length."""
    return not isinstance(module, nn.RNNBase) or type(module).__module__.startswith("bitlathe.")


class DynamoCall:
    """A frame that Dynamo fails on runs eagerly where it stands, so no part runs twice."""

    def __init__(self, module: nn.Module, most_graphs: int, *, generates: bool) -> None:
        self._module, self._scales = module, ScalesForDynamo(module)
        self._hopeless: dict[CodeType, str] = {}
        # Dynamo keeps a few graphs for each code object, so every model needs one of its own.
        own = FunctionType(_call.__code__.replace(co_name=f"call_{id(self)}"), globals())
        self._traced = supervised(
            own,
            backend,
            self._supervise,
            dynamic=generates or None,
            specialize_float=True,
            automatic_dynamic_shapes=not generates,  # each cache would get a length of its own
            skip_nnmodule_hook_guards=False,
            allow_rnn=all(map(_is_one_operator, module.modules())),
            recompile_limit=most_graphs,
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        token = _FAILURES.set(failures := dict[CodeType, str]())
        try:
            with self._scales.during(kwargs):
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
