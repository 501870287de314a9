"""PEFT's LoRAs in plans, such that switching, disabling or scaling them traces nothing.

A graph has all of a layer's adapters, and takes their scales as one more weight, with zero for an
adapter that is off. DoRAs add a gain for each output. Those tensors are brought up to date before
each call. That is sound only if nothing switches an adapter during the call. Elsewhere PEFT's code
is traced, once for each state.
"""

import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from inspect import isfunction, unwrap
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe.compat.diffusers import scaled_loras
from bitlathe.compat.peft import LORA_LAYERS, SWITCHES, chosen_copy
from bitlathe.nn._lora import (
    FACTOR_HOLDERS,
    IN_PLAN,
    PlanInputs,
    dora_gains,
    dora_parameters,
    has_hooks,
    take_over_layers,
    takes_gains,
)

# What is None in a layer's stand-in, so that a change to these is no change to the model.
UNTRACED = frozenset({*SWITCHES, IN_PLAN})
_LIBRARIES = ("transformers", "diffusers")
_SWITCHING_WORDS = re.compile("adapter|scal(ing|e_l)|set_scale", re.IGNORECASE)


def _is_switchable(module: Any, *, with_gains: bool = False) -> bool:
    """A scale of zero does not turn off a DoRA, so that needs `_Gains` too."""
    if (
        not type(module).__module__.startswith(LORA_LAYERS)
        or type(module) not in take_over_layers()
    ):
        return False
    if not module.r or module.merged or has_hooks(module):
        return False
    return not module.lora_variant or (with_gains and takes_gains(module))


def _active(layer: Any) -> list[str]:
    return [] if layer.disable_adapters else [x for x in layer.active_adapters if x in layer.r]


def _present_scales(layer: Any) -> list[float]:
    active = _active(layer)
    return [layer.scaling[name] * active.count(name) for name in layer.r]


def _tensor_of(scales: list[float]) -> Tensor:
    with torch.inference_mode(False):  # it must serve inside that mode and outside
        return torch.tensor(scales, dtype=torch.float32, device="cpu")


class _Gains:
    """A layer's `dora_gains`. They take a pass over its weight, so they are kept while they hold.

    A write through `.data` leaves no trace on a parameter, so the adapters' values are compared.
    The weight is read-only, and replacing it makes new stand-ins.
    """

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._made_for: object = None
        self._copies: list[Tensor] = []
        with torch.inference_mode(False):
            self.tensor = dora_gains(layer, ())
        self.update()

    def update(self) -> None:
        layer, active = self._layer, _active(self._layer)
        state, doras = [(name, layer.scaling[name]) for name in active], layer.lora_variant
        values = [x for name in active if name in doras for x in dora_parameters(layer, name)]
        if state != self._made_for or not all(map(torch.equal, values, self._copies)):
            self.tensor.copy_(dora_gains(layer, active))
            self._made_for, self._copies = state, [x.detach().clone() for x in values]


class StandIns:
    """What the direct tracer sees in place of PEFT's modules."""

    def __init__(self) -> None:
        self.layers: list[nn.Module] = []  # whose adapters can be switched
        self.wrappers: list[Any] = []  # of `modules_to_save`, and the containers of their modules
        self._replaced: dict[int, nn.Module] = {}
        self._scales: list[tuple[Tensor, list[float]]] = []  # of each layer
        self._gains: list[_Gains] = []

    def __call__(self, module: nn.Module) -> nn.Module:
        if id(module) in self._replaced:
            return self._replaced[id(module)]
        if _is_switchable(module, with_gains=True):
            stand_in, scales = object.__new__(type(module)), _present_scales(module)
            # Code that reads the switches then fails, and does not find the class's defaults.
            vars(stand_in).update(vars(module) | dict.fromkeys(UNTRACED))
            vars(stand_in)[IN_PLAN] = inputs = PlanInputs(_tensor_of(scales), {})
            if module.lora_variant:
                self._gains.append(_Gains(module))
                inputs.gains = self._gains[-1].tensor
            self.layers.append(module)
            self._scales.append((inputs.scales, scales))
        elif (chosen := chosen_copy(module)) is not None and not has_hooks(module):
            stand_in = self(chosen)  # the copies of two adapters then share a graph
            self.wrappers += (
                module,
                module._modules,
                module.get_submodule("modules_to_save")._modules,
            )
            self.wrappers += module._forward_hooks, module._forward_pre_hooks
        else:
            return module
        self._replaced[id(module)] = stand_in
        return stand_in

    def update_scales(self) -> None:
        for layer, (tensor, scales) in zip(self.layers, self._scales, strict=True):
            if (present := _present_scales(layer)) != scales:
                tensor.copy_(_tensor_of(present))
                scales[:] = present
        for gains in self._gains:
            gains.update()


class ScalesForDynamo:
    """Dynamo reads the model itself, so its layers hold their scales while any call runs."""

    def __init__(self, model: Any) -> None:
        self._model, self._lock, self._calls = model, threading.Lock(), 0

    @contextmanager
    def during(self) -> Iterator[None]:
        layers = self._layers()
        if not layers:
            yield
            return
        with self._lock:
            self._calls += 1
            for layer in layers:
                holders = {name: _frozen(layer._modules[name]) for name in FACTOR_HOLDERS}
                vars(layer)[IN_PLAN] = PlanInputs(_tensor_of(_present_scales(layer)), holders)
        try:
            yield
        finally:
            with self._lock:
                self._calls -= 1
                for layer in () if self._calls else layers:
                    vars(layer).pop(IN_PLAN, None)

    def _layers(self) -> list[Any]:
        """None of them if the user's code might switch an adapter, as a hook or a wrapper may."""
        model = self._model
        kind: type = type(model)
        if LORA_LAYERS not in sys.modules or not _leaves_adapters_alone(kind):
            return []
        if _library_of(kind) not in _LIBRARIES and "peft_config" not in vars(model):
            return []
        modules = list(model.modules())
        if any(module._forward_hooks or module._forward_pre_hooks for module in modules):
            return []
        return [*filter(_is_switchable, modules)]


@contextmanager
def scaled_by_argument(model: nn.Module, keywords: dict[str, Any], name: str) -> Iterator[None]:
    """A diffusers model would scale its LoRAs during the call. This does it around the call."""
    options = keywords[name]
    if not (isinstance(options, dict) and type(options.get("scale")) in (int, float)):
        yield
        return
    keywords[name] = {key: value for key, value in options.items() if key != "scale"} or None
    with scaled_loras(model, options["scale"]):
        yield


def _frozen(module: nn.Module) -> nn.Module:
    """The same weights without `requires_grad`, which PEFT flips and Dynamo guards on."""
    modules = {name: child and _frozen(child) for name, child in module._modules.items()}
    learning = {n: x for n, x in module._parameters.items() if x is not None and x.requires_grad}
    if not learning and modules == module._modules:
        return module
    twin, parameters = object.__new__(type(module)), dict(module._parameters)
    parameters |= {name: nn.Parameter(x.detach(), False) for name, x in learning.items()}
    vars(twin).update(vars(module), _modules=modules, _parameters=parameters)
    return twin


def _library_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


@cache
def _leaves_adapters_alone(kind: type) -> bool:
    """Whether no method that the user has written for this class speaks of adapters or scales."""
    own = (base for base in kind.__mro__ if _library_of(base) not in ("torch", *_LIBRARIES))
    methods = (unwrap(x) for base in own for x in vars(base).values() if isfunction(x))
    codes = [method.__code__ for method in methods if isfunction(method)]
    return not any(_SWITCHING_WORDS.search(name) for code in codes for name in code.co_names)
