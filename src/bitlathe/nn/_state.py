"""State dicts of modules with quantized weights hold plain bytes, in the canonical layout."""

from typing import Any

import torch
from torch import Tensor, nn

from bitlathe.nn._weight import QuantizedWeight, quantize_weight, weight_from_bytes


def quantized_parameters(module: nn.Module) -> dict[str, QuantizedWeight]:
    """The module's own, not its children's."""
    parameters: Any = module._parameters.items()
    return {name: value for name, value in parameters if isinstance(value, QuantizedWeight)}


def add_state_hooks(module: nn.Module) -> None:
    if _write_bytes not in module._state_dict_hooks.values():
        module.register_state_dict_post_hook(_write_bytes)
        module.register_load_state_dict_pre_hook(_read_bytes)


def remove_state_hooks(module: nn.Module) -> None:
    for hooks in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
        for key, hook in list(hooks.items()):
            if getattr(hook, "hook", hook) in (_write_bytes, _read_bytes):
                del hooks[key]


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
            loaded = _as_weight(value, weight)
        except ValueError as error:
            errors.append(f"cannot load {key}: {error}")
            continue
        if metadata.get("assign_to_params_buffers"):
            state[key] = loaded
        else:
            weight._become(loaded)


def _as_weight(value: Tensor, like: QuantizedWeight) -> QuantizedWeight:
    """Bytes are read as they are. Float values are quantized as `like` was."""
    if not value.is_floating_point():
        return weight_from_bytes(value, like._arrangement)
    if value.shape != like.shape:
        raise ValueError(f"size mismatch: {list(value.shape)} is not {list(like.shape)}")
    if isinstance(value, QuantizedWeight):
        return value
    with torch.no_grad():
        return quantize_weight(value, like._qweight.scheme, like._arrangement)
