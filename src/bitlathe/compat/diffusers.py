"""diffusers' private names, each with a way round. Importing this does not import diffusers."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

from bitlathe.compat import find, warn_of_missing

FILE_READER = "safetensors.torch:load_file"  # diffusers looks it up there at every call
GROUP_OFFLOADING = "diffusers.hooks.group_offloading"
# Where a config came from, and the options that it was not given, in another order in each process.
# Under other names they would only keep saved plans from being found.
CONFIG_NOTES = ("_name_or_path", "_use_default_values")


def drop_from_config(model: Any, key: str) -> None:
    if "_internal_dict" in vars(model):
        fields = {name: value for name, value in model.config.items() if name != key}
        model._internal_dict = type(model.config)(fields)
    else:
        model.register_to_config(**{key: None})


def substitute_in_disk_groups(substitute: Callable[[Any], Any]) -> None:
    """Have each group that goes to disk read and write the `.data` of `substitute(tensor)`."""
    group_class = find(f"{GROUP_OFFLOADING}:ModuleGroup")
    if group_class is None:
        consequence = "quantized weights can be offloaded by groups only to memory"
        warn_of_missing(f"{GROUP_OFFLOADING}:ModuleGroup", consequence)
        return
    initialize = group_class.__init__

    @wraps(initialize)
    def initialize_and_substitute(group: Any, *args: Any, **kwargs: Any) -> None:
        initialize(group, *args, **kwargs)
        if tensors := getattr(group, "key_to_tensor", None):
            group.key_to_tensor = {key: substitute(tensor) for key, tensor in tensors.items()}
            group.tensor_to_key = {tensor: key for key, tensor in group.key_to_tensor.items()}

    group_class.__init__ = initialize_and_substitute


@cache
def lora_scale_keyword(model_class: Any) -> str | None:
    """The argument of `forward` whose "scale" diffusers' `apply_lora_scale` gives to all LoRAs.

    Without it each scale is traced by itself.
    """
    forward = model_class.forward
    if getattr(forward, "__globals__", {}).get("__name__") != "diffusers.utils.peft_utils":
        return None
    return inspect.getclosurevars(forward).nonlocals.get("kwargs_name")


@contextmanager
def scaled_loras(model: Any, scale: float) -> Iterator[None]:
    """As `apply_lora_scale` does it."""
    from diffusers.utils import scale_lora_layers, unscale_lora_layers

    if "peft" not in sys.modules:  # there are none, and those functions would import it
        yield
        return
    scale_lora_layers(model, scale)
    try:
        yield
    finally:
        unscale_lora_layers(model, scale)
