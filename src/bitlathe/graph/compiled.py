"""`compile`: the call of a module, routed through a tracer to native plans."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, cached_property, wraps
from types import MethodType
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import torch
from torch import nn

from bitlathe.compat import warn_of_missing
from bitlathe.compat.collector import collecting_rarely
from bitlathe.compat.diffusers import lora_scale_keyword
from bitlathe.compat.torch import (
    CAN_REPLACE_CALLS,
    call_eagerly,
    has_global_forward_hooks,
    has_global_forward_pre_hooks,
    is_any_autocast_enabled,
    replace_call,
    replaced_call,
)
from bitlathe.dispatch import record
from bitlathe.formats.names import look_up
from bitlathe.graph import interrupts
from bitlathe.graph.adapters import scaled_by_argument
from bitlathe.graph.eager import eager_choice, reason_of
from bitlathe.graph.ragged import promise_unread_padding
from bitlathe.graph.specs import is_own_forward
from bitlathe.jit.quotas import PLANS
from bitlathe.models.pipelines import (
    called_parts,
    is_sentence_encoder,
    pools_real_tokens,
    require_model,
)
from bitlathe.ops._operands import is_observed

Model = TypeVar("Model")


# What users may ask for, and the format of the pages. A scaled int16 cannot overflow, and is both
# more precise and faster than a float16.
_CACHES = {"auto": "int16", "float32": "float32", "float16": "float16", "int8": "int8"}


class GenerationOptions(NamedTuple):
    format: str  # of the KV cache
    speculate: bool


class Library(Protocol):
    """A library whose models need more than tracing. `integrations` adds these."""

    def owns(self, module: nn.Module) -> bool: ...

    def entry_points(self, model: nn.Module) -> Iterable[nn.Module]:
        """Its models within any model that `generate()` calls by themselves."""

    def registries(self) -> list[dict[str, Any]] | None:
        """Where its models look up functions, which users can add to. None if unknown."""

    def adopt(self, module: nn.Module) -> bool:
        """Whether this model of its own generates tokens."""

    def take_over_generation(self, module: nn.Module, options: GenerationOptions) -> None:
        """Send the `generate()` of this model of its own, if it has one, to our token loop."""

    def prepare(self, keywords: dict[str, Any]) -> bool:
        """Make the call like others, so that they share a graph. False if it should run eagerly."""

    def is_prompt(self, keywords: dict[str, Any]) -> bool:
        """Whether the call is given a cache that is still empty."""


LIBRARIES: list[Library] = []
_MOST_GRAPHS = 32  # for one model; any further kind of input runs eagerly
# Such an argument may be a timestep, new in every call. Only Dynamo can leave it open.
_NUMBERS = {int, float}
_GRADIENTS = "gradients are on"
_OBJECTION: ContextVar[str | None] = ContextVar("objection", default=None)
_CALLED: ContextVar[nn.Module | None] = ContextVar("called", default=None)  # the innermost


@collecting_rarely()
def compile(
    model: Model, *, cache: str = "auto", speculate: bool = True, skip_padding: bool = False
) -> Model:
    """Make `model(...)` run as fused native plans, in place, and return the model.

    It takes a module, or a pipeline of transformers or diffusers. The first call with each new kind
    of input traces the model, which takes seconds. Operators that have no kernel run in PyTorch,
    and with gradients on the whole model does.

    `generate()` keeps keys and values in the type that `cache` names: "auto" (16 bits), "float32",
    "float16" or "int8". With `speculate` it verifies guessed tokens, which changes no answer.

    A transformers model does no work on padding that its results do not depend on. With
    `skip_padding` it does none at all, and what it returns at padded positions means nothing.
    """
    require_model("compile", model, 'for a function, use torch.compile(f, backend="bitlathe")')
    options = GenerationOptions(look_up("cache", cache, _CACHES), speculate)
    for name, value in (("speculate", speculate), ("skip_padding", skip_padding)):
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}")
    PLANS.most_bytes()  # a bad setting is refused here, and not taken for a failure to trace
    if can_trace():
        for module in _entry_points(model):
            if not is_compiled(module):
                replace_call(module, _CompiledCall(module))
            cast(_CompiledCall, replaced_call(module)).skip_padding(skip_padding)
            for library in (each for each in LIBRARIES if each.owns(module)):
                library.take_over_generation(module, options)
        if is_sentence_encoder(model):
            promise_unread_padding(model, "encode", pools_real_tokens)
    return model


def is_compiled(module: nn.Module) -> bool:
    return isinstance(replaced_call(module), _CompiledCall)


@cache
def can_trace() -> bool:
    """Whether this version of torch has all the names that tracing needs. If not, it warns."""
    missing = None if CAN_REPLACE_CALLS else "torch.nn.Module._compiled_call_impl"
    try:
        with interrupts.held():  # a library that is half imported cannot be imported again
            import bitlathe.compat.dynamo  # noqa: F401
    except (ImportError, AttributeError) as error:
        missing = f"torch._dynamo of the expected kind ({reason_of(error)})"
    if missing:
        warn_of_missing(missing, "compiled models run eagerly")
    return not missing


def _entry_points(model: Any) -> Iterator[nn.Module]:
    for part in called_parts(model):
        yield part
        yield from (inner for library in LIBRARIES for inner in library.entry_points(part))


@contextmanager
def without_plans(reason: str) -> Iterator[None]:
    token = _OBJECTION.set(reason)
    try:
        yield
    finally:
        _OBJECTION.reset(token)


def objection_to_plans() -> str | None:
    """A plan hides its operators from whatever follows or alters them."""
    if torch.is_grad_enabled():
        return _GRADIENTS
    if is_any_autocast_enabled():
        return "autocast is on"
    if is_observed() or has_global_forward_hooks() or has_global_forward_pre_hooks():
        return "a tracer, a transform or a global hook watches its operators"
    return _OBJECTION.get()


class _CompiledCall:
    def __init__(self, module: nn.Module) -> None:
        from bitlathe.graph.direct import DirectCall  # these import torch's tracers

        self._module, self._has_warned = module, False
        library = next((each for each in LIBRARIES if each.owns(module)), None)
        generates = library is not None and library.adopt(module)
        self._decoding = library if generates else None
        self._run: Callable[..., Any] = self._through_dynamo
        if library is not None:
            _route_forward(module)
        self._minds_numbers = library is None
        self._scale_keyword = lora_scale_keyword(cast(Hashable, type(module))) or ""
        within = [each.registries() for each in LIBRARIES if any(map(each.owns, module.modules()))]
        if None not in within:
            registries = [registry for each in within for registry in each or ()]
            self._run = DirectCall(module, registries, self._run, _MOST_GRAPHS, generates=generates)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # as a part of a larger model
            return call_eagerly(self._module, *args, **kwargs)
        token = _CALLED.set(self._module)
        try:
            return self._call(args, kwargs)
        finally:
            _CALLED.reset(token)

    def skip_padding(self, always: bool) -> None:
        if hasattr(self._run, "skips_padding"):  # only the direct tracer knows which is the mask
            self._run.skips_padding = always

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if reason := objection_to_plans():
            self._explain(reason)
            return call_eagerly(self._module, *args, **kwargs)
        if self._decoding is not None and not self._decoding.prepare(kwargs):
            return call_eagerly(self._module, *args, **kwargs)
        numbers = self._minds_numbers and _NUMBERS & {*map(type, (*args, *kwargs.values()))}
        run = self._through_dynamo if numbers else self._run
        if self._scale_keyword not in kwargs:
            return run(*args, **kwargs)
        with scaled_by_argument(self._module, kwargs, self._scale_keyword):
            return run(*args, **kwargs)

    def _explain(self, reason: str) -> None:
        record(eager_choice("the whole model", reason))
        if reason is _GRADIENTS and not (self._has_warned or self._module.training):
            self._has_warned = True
            warnings.warn(
                f"this compiled {type(self._module).__name__} runs eagerly, since {reason}; "
                "call it under torch.no_grad()",
                stacklevel=5,
            )

    def _through_dynamo(self, /, *args: Any, **kwargs: Any) -> Any:
        # A graph for prompts would double the wait.
        if self._decoding is not None and self._decoding.is_prompt(kwargs):
            return call_eagerly(self._module, *args, **kwargs)
        return self._dynamo(*args, **kwargs)

    @cached_property
    def _dynamo(self) -> Callable[..., Any]:
        from bitlathe.graph.through_dynamo import DynamoCall

        with interrupts.held():
            return DynamoCall(self._module, _MOST_GRAPHS, generates=self._decoding is not None)


def _route_forward(module: nn.Module) -> None:
    """sentence-transformers and PEFT call `model.forward(...)`, which passes `model(...)` by.

    It stays a method of the same signature, so a copy or a pickle of the model binds it anew.
    """
    if not is_own_forward(module.forward, module):
        return  # someone has put a function of their own there

    @wraps(type(module).forward)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not _is_like_a_call(self):
            return type(self).forward(self, *args, **kwargs)
        return self(*args, **kwargs)

    forward.__name__ = "forward"  # the name that a pickle looks up
    forward.is_routed = True  # type: ignore[attr-defined]
    vars(module)["forward"] = MethodType(forward, module)


def _is_like_a_call(module: nn.Module) -> bool:
    """Whether `forward` was called from outside, and no hook would tell the difference."""
    has_hooks = bool(module._forward_hooks or module._forward_pre_hooks)
    has_hooks = has_hooks or has_global_forward_hooks() or has_global_forward_pre_hooks()
    return _CALLED.get() is not module and is_compiled(module) and not has_hooks
