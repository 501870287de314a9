"""Taking a model or a call's arguments apart into tensors and a *spec*, as a pytree is, and back.

A spec is hashable, and holds all but the tensors: equal specs with like tensors compute the same.
That is only known of the code of a few libraries, so anything else is refused as foreign.
"""

import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from functools import partial
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodType, NoneType
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe.compat import diffusers, transformers
from bitlathe.compat.torch import BoundHook

Spec = tuple[Any, ...]  # one of these kinds, and then what that kind needs
_LEAF, _VALUE, _TUPLE, _HOLDER, _AGAIN, _METHOD = range(6)

MODEL_LIBRARIES = {"transformers", "kernels", "peft", "diffusers", "timm", "torchvision"}
_LIBRARIES = {"torch", "bitlathe", *MODEL_LIBRARIES}
# The libraries' own modules import functions from these, so such a function is no user's patch.
_IMPORTED = {*_LIBRARIES, *sys.stdlib_module_names, "typing_extensions", "scipy"}
_IMPORTED |= {"accelerate", "huggingface_hub", "safetensors"}
_CONSTANTS = {NoneType, bool, int, float, str, bytes, range, re.Pattern, torch.dtype, torch.device}
_CONSTANTS |= {type(Path())}
_CONTAINERS = {tuple, list, set, dict, OrderedDict}
_FUNCTIONS = (FunctionType, BuiltinFunctionType, MethodType, partial)
_CODE = (type, *_FUNCTIONS)
# Attributes of modules that serve saving, training or `generate()`, and that its copy does without.
_UNREAD = {"_compiled_call_impl", "_weight_conversions", "hf_quantizer"}
_UNREAD |= {"generate", "generation_config", "name_or_path"} | {
    name for name in vars(nn.Module()) if re.search("backward|state_dict|persistent", name)
}
_NOTES = {*diffusers.CONFIG_NOTES, *transformers.CONFIG_NOTES}  # that no call reads


class ForeignError(Exception):
    """The user's own code might do anything, so TorchDynamo has to read it."""


class Flattener:
    """Numbers the *leaves*, and the *holders*: lists, sets, dictionaries and objects.

    What it has met keeps its number, so a second `spec_of` tells what became of it.
    """

    def __init__(
        self, *, with_integers: bool = False, stand_in: Callable[[nn.Module], Any] | None = None
    ) -> None:
        """Tensors and open sizes are leaves. If asked, so are the counts that objects keep.

        A bare integer never is: code asks `isinstance(x, int)` of those, which an open size fails.
        `stand_in` gives what to take apart in place of each module.
        """
        self.leaves: list[Any] = []
        self.holders: list[Any] = []
        self._with_integers, self._stand_in = with_integers, stand_in
        self._numbers: dict[int, int] = {}
        self._visited: set[int] = set()

    def spec_of(self, value: Any) -> Spec:
        self._visited.clear()
        return self._spec(value)

    def _spec(self, value: Any, *, is_field: bool = False) -> Spec:
        if self._stand_in is not None and isinstance(value, nn.Module):
            value = self._stand_in(value)
        kind = type(value)
        if kind is torch.SymInt or (kind is int and is_field and self._with_integers):
            self.leaves.append(value)
            return _LEAF, len(self.leaves) - 1
        if kind in _CONSTANTS or isinstance(value, Enum):
            return _VALUE, value, kind  # 1, 1.0 and True are equal
        if isinstance(value, Tensor):
            if value.layout != torch.strided or value.is_nested:
                raise ForeignError("it has a tensor that is not plainly strided")
            return _LEAF, self._number(value, self.leaves)
        if isinstance(value, _CODE):
            _require_library(value)
            if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
                return _METHOD, value.__func__, self._spec(value.__self__)
            return _VALUE, value, kind
        if kind not in _CONTAINERS:
            _require_library(kind)
        if isinstance(value, tuple):
            return _TUPLE, kind, self._specs(value)
        fields = {} if kind in _CONTAINERS else _fields_of(value)
        number = self._number(value, self.holders)
        if number in self._visited:
            return _AGAIN, number
        self._visited.add(number)
        value = _without_notes(value) if isinstance(value, dict) else value
        keys = tuple(value) if isinstance(value, dict) else None
        items = value.values() if keys else value if isinstance(value, list | set) else ()
        items = sorted(items, key=repr) if kind is set else items  # the same in every process
        named = tuple(fields), tuple(self._spec(x, is_field=True) for x in fields.values())
        return _HOLDER, number, kind, keys, self._specs(items), *named

    def _specs(self, values: Iterable[Any]) -> tuple[Spec, ...]:
        return tuple(map(self._spec, list(values)))

    def _number(self, value: Any, among: list[Any]) -> int:
        number = self._numbers.setdefault(id(value), len(among))
        if number == len(among):
            among.append(value)
        return number


def unflattened(spec: Spec, leaves: Sequence[Any], holders: Sequence[Any] = ()) -> Any:
    """What has this spec and these leaves. The `holders` are filled in place; others are new."""
    made = dict(enumerate(holders))

    def build(spec: Spec) -> Any:
        if spec[0] == _VALUE:
            return spec[1]
        if spec[0] == _LEAF:
            return leaves[spec[1]]
        if spec[0] == _AGAIN:
            return made[spec[1]]
        if spec[0] == _METHOD:
            return MethodType(spec[1], build(spec[2]))
        if spec[0] == _TUPLE:
            make: Any = getattr(spec[1], "_make", spec[1])  # named tuples have the former
            return make(map(build, spec[2]))
        _, number, kind, keys, items, names, fields = spec
        if number not in made:
            made[number] = kind.__new__(kind)
            if issubclass(kind, nn.Module):
                nn.Module.__init__(made[number])
        holder = made[number]
        if names:
            vars(holder).update(zip(names, map(build, fields), strict=True))
        if keys:
            for key, item in zip(keys, items, strict=True):
                holder[key] = build(item)
        elif isinstance(holder, list):
            holder[:] = map(build, items)
        elif items:
            holder.update(map(build, items))
        return holder

    return build(spec)


def functions_in(namespace: Mapping[str, Any]) -> tuple[Any, ...]:
    """Those of a class, a Python module or a registry, where users put their own in as patches."""
    functions = tuple(
        value
        for name, value in list(namespace.items())
        # Dynamo leaves its own among the globals of code that it has read.
        if isinstance(value, _FUNCTIONS) and not name.startswith("__")
    )
    for function in (x for x in functions if type(x) is not BuiltinFunctionType):
        _require_library(function, _IMPORTED)
    return functions


def defaults_in(kind: type) -> tuple[Any, ...]:
    """The constants of a class, which its instances read as if they were their own."""
    return tuple(x for x in vars(kind).items() if type(x[1]) in _CONSTANTS and x[0][0] != "_")


def _fields_of(value: Any) -> dict[str, Any]:
    if not hasattr(value, "__dict__"):
        raise ForeignError(f"it cannot see into a {type(value).__name__}")
    if not isinstance(value, nn.Module):
        return _without_notes(dict(vars(value)))
    _require_library(type(value).forward)  # someone may have replaced it
    fields = dict(vars(value))  # at once, since another thread may add one
    if is_own_forward(fields.get("forward"), value):
        del fields["forward"]
    return {n: x for n, x in fields.items() if n not in _UNREAD and type(x) is not BoundHook}


def _without_notes(fields: dict[Any, Any]) -> dict[Any, Any]:
    if _NOTES.isdisjoint(fields):
        return fields
    return {name: x for name, x in fields.items() if name not in _NOTES}


def is_own_forward(forward: Any, module: nn.Module) -> bool:
    """Whether this attribute only leads to the class's own `forward`, as `compile` makes it."""
    function = forward.__func__ if getattr(forward, "__self__", None) is module else None
    return function is type(module).forward or hasattr(function, "is_routed")


def _require_library(code: Any, libraries: set[str] = _LIBRARIES) -> None:
    while isinstance(code, partial | MethodType):
        code = code.func if isinstance(code, partial) else code.__func__
    # `functools.wraps` lends a function the module of the one that it wraps, but not the globals.
    for module in (code.__module__, getattr(code, "__globals__", {}).get("__name__", "torch")):
        if str(module).partition(".")[0] not in libraries:
            raise ForeignError(f"{getattr(code, '__qualname__', code)} comes from {module}")
