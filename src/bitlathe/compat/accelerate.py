"""accelerate's private names, each with a way round. Importing this does not import accelerate."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import Tensor, nn

from bitlathe.compat import find, warn_of_missing

HOOKS = "accelerate.hooks"


def convert_onloaded(convert: Callable[[Tensor, Tensor, Any], Tensor]) -> None:
    """Have offloading hooks put `convert(value, current tensor, device)` into a module."""
    path = f"{HOOKS}:set_module_tensor_to_device"
    put = find(path)
    if put is None:
        warn_of_missing(path, "quantized weights must be offloaded with an explicit `state_dict=`")
        return

    @wraps(put)
    def convert_and_put(
        module: nn.Module, name: str, device: Any, value: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        # It knows tied tensors by their address, which is 0 for every quantized or meta one.
        (kwargs.get("tied_params_map") or {}).pop(0, None)
        if isinstance(value, Tensor):
            holder, _, attribute = name.rpartition(".")
            value = convert(value, getattr(module.get_submodule(holder), attribute), device)
        put(module, name, device, value, *args, **kwargs)

    vars(find(HOOKS))["set_module_tensor_to_device"] = convert_and_put


def offloaded_value(model: nn.Module, key: str) -> Tensor | None:
    """What a hook holds for this tensor of the state dict; None if none can be found."""
    path = key
    while path:
        path = path.rpartition(".")[0]
        weights = getattr(getattr(model.get_submodule(path), "_hf_hook", None), "weights_map", None)
        if weights is not None:
            value: Tensor = weights[key.removeprefix(f"{path}.")]
            return value
    return None
