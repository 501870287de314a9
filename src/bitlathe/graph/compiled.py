"""`compile`: the call of a module, routed through a tracer to native plans."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FunctionType
from typing import Any, Protocol, TypeVar

import torch
from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from bitlathe.ops._operands import is_observed

Model = TypeVar("Model", bound=nn.Module)


class Library(Protocol):
    """A library whose models can be traced directly. `integrations` adds these."""

    def owns(self, module: nn.Module) -> bool: ...

    def entry_points(self, model: nn.Module) -> Iterable[nn.Module]:
        """Its models within any model that `generate()` calls by themselves."""

    def registries(self) -> list[dict[str, Any]] | None:
        """Where its models look up functions, which users can add to. None if unknown."""

    def adopt(self, module: nn.Module) -> bool:
        """Whether this model of its own generates tokens."""

    def prepare(self, keywords: dict[str, Any]) -> bool:
        """Make the call like others, so that they share a graph. False if it should run eagerly."""

    def is_prompt(self, keywords: dict[str, Any]) -> bool:
        """Whether the call is given a cache that is still empty."""


LIBRARIES: list[Library] = []
_MOST_GRAPHS = 32  # for one model; any further kind of input runs eagerly


def compile(model: Model) -> Model:
    """Make `model(...)` run as fused native plans, in place, and return the model.

    The first call with each new kind of input traces the model, which takes seconds. Operators that
    have no kernel run in PyTorch, and with gradients on the whole model does.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"compile takes a torch.nn.Module, not {type(model).__name__}; "
            'for a function, use torch.compile(function, backend="bitlathe")'
        )
    modules: list[nn.Module] = [model]
    modules += (part for each in LIBRARIES for part in each.entry_points(model))
    for module in modules:
        if not is_compiled(module):
            module._compiled_call_impl = _CompiledCall(module)
    return model


def is_compiled(module: nn.Module) -> bool:
    return isinstance(module._compiled_call_impl, _CompiledCall)


def _call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def _needs_each_operator() -> bool:
    """Whether something outside the model follows or alters what it does, which a plan hides."""
    return (
        torch.compiler.is_dynamo_compiling()  # as a part of a larger model
        or torch.is_grad_enabled()
        or torch._C._is_any_autocast_enabled()
        or is_observed()
        or bool(_global_forward_hooks or _global_forward_pre_hooks)
    )


class _CompiledCall:
    def __init__(self, module: nn.Module) -> None:
        from bitlathe.graph.backend import backend  # Dynamo takes a second to import
        from bitlathe.graph.direct import DirectCall

        self._module = module
        library = next((each for each in LIBRARIES if each.owns(module)), None)
        generates = library is not None and library.adopt(module)
        self._decoding = library if generates else None
        self._run: Callable[..., Any] = self._through_dynamo
        if library is not None and (registries := library.registries()) is not None:
            self._run = DirectCall(module, registries, self._run, _MOST_GRAPHS, generates=generates)
        # Dynamo keeps a few graphs for each code object, so every model needs one of its own.
        own = FunctionType(_call.__code__.replace(co_name=f"call_{id(self)}"), globals())
        self._traced = torch.compile(own, backend=backend, dynamic=generates or None)
        self._settings = {
            "specialize_float": True,
            "automatic_dynamic_shapes": not generates,  # each cache would get a length of its own
            "skip_nnmodule_hook_guards": False,
            "recompile_limit": _MOST_GRAPHS,
        }

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _needs_each_operator():
            return self._module._call_impl(*args, **kwargs)
        if self._decoding is not None and not self._decoding.prepare(kwargs):
            return self._module._call_impl(*args, **kwargs)
        return self._run(*args, **kwargs)

    def _through_dynamo(self, /, *args: Any, **kwargs: Any) -> Any:
        # A graph for prompts would double the wait.
        if self._decoding is None or not self._decoding.is_prompt(kwargs):
            # If an operator refuses its arguments, the model itself words that better.
            refusal = torch._dynamo.exc.TorchRuntimeError
            with suppress(refusal), torch._dynamo.config.patch(self._settings):
                return self._traced(self._module, *args, **kwargs)
        return self._module._call_impl(*args, **kwargs)
