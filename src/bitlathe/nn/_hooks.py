"""Hooks for any module with quantized weights: state dicts of plain bytes, casts and moves."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe.compat.torch import BoundHook, relist_parameters
from bitlathe.nn._weight import QuantizedWeight, as_parameter, quantize_weight, weight_from_bytes


def quantized_parameters(module: nn.Module) -> dict[str, QuantizedWeight]:
    """The module's own, not its children's."""
    parameters: Any = module._parameters.items()
    return {name: value for name, value in parameters if isinstance(value, QuantizedWeight)}


def add_hooks(module: nn.Module) -> None:
    if _write_bytes not in module._state_dict_hooks.values():
        module.register_state_dict_post_hook(_write_bytes)
        module.register_load_state_dict_pre_hook(_read_bytes)
        vars(module)["_apply"] = BoundHook(_apply, module)  # weakly bound, and can be copied


def remove_hooks(module: nn.Module) -> None:
    for hooks in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
        for key, hook in list(hooks.items()):
            if getattr(hook, "hook", hook) in (_write_bytes, _read_bytes):
                del hooks[key]
                vars(module).pop("_apply", None)


def _apply(module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
    """Behind `.to()`. torch would swap a tensor subclass, which fails once it has been traced."""
    weights = quantized_parameters(module)
    module._parameters.update(dict.fromkeys(weights))
    try:
        type(module)._apply(module, convert, recurse)
    finally:
        module._parameters.update(weights)  # type: ignore[arg-type]
    for name, weight in weights.items():
        converted = convert(weight)
        if not isinstance(converted, QuantizedWeight):
            if converted.dtype != weight.dtype:
                raise TypeError(f"the quantized {name} cannot become {converted.dtype}")
            blank = torch.zeros_like(weight._packed, device=converted.device)  # for `to_empty`
            converted = weight._around(blank)
        if converted.is_meta != weight.is_meta:
            module._parameters[name] = as_parameter(converted)  # type: ignore[assignment]
        elif converted is not weight:
            weight.data = converted
    relist_parameters(module)
    return module


def _write_bytes(module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    for name, weight in quantized_parameters(module).items():
        # `keep_vars=True` asks for the parameters themselves, as tracers do.
        if (
            isinstance(state.get(prefix + name), QuantizedWeight)
            and state[prefix + name] is not weight
        ):
            state[prefix + name] = weight._qweight._to_canonical()


_write_bytes._from_public_api = True  # type: ignore[attr-defined]  # also once unpickled


def _read_bytes(
    module: nn.Module,
    state: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    for name, weight in quantized_parameters(module).items():
        key = prefix + name
        value = state.get(key)
        if not isinstance(value, Tensor):
            continue  # torch reports it
        state[key] = weight  # torch then copies the weight to itself, which does nothing
        try:
            loaded = as_weight(value, weight)
        except ValueError as error:
            errors.append(f"cannot load {key}: {error}")
            continue
        if metadata.get("assign_to_params_buffers"):
            state[key] = loaded
        else:
            weight._become(loaded)


def as_weight(value: Tensor, like: QuantizedWeight) -> QuantizedWeight:
    """Bytes are read as they are. Float values are quantized as `like` was."""
    if not value.is_floating_point():
        return weight_from_bytes(value, like._arrangement)
    if value.shape != like.shape:
        raise ValueError(f"size mismatch: {list(value.shape)} is not {list(like.shape)}")
    if isinstance(value, QuantizedWeight):
        return value
    with torch.no_grad():
        return quantize_weight(value, like._qweight.scheme, like._arrangement)
