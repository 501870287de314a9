"""What bitlathe knows of PEFT's insides, each with a way round. Importing this imports no PEFT."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

from bitlathe.compat import find, warn_of_missing
from bitlathe.compat.transformers_loading import save_under_own_keys

LORA_LOADERS = "diffusers.loaders.peft"  # it imports the pipelines' loader too
LORA_LAYERS = "peft.tuners.lora.layer"
LORA_CLASSES = ("Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d")  # its classes that we know
# Where a layer keeps which adapters are on, and their scales. Were one renamed, it would count as a
# part of the model again, and changing it would trace another graph.
SWITCHES = ("_active_adapter", "_disable_adapters", "scaling")
_DORA = "peft.tuners.lora.dora"

Around = Callable[..., AbstractContextManager[object]]


def _wrap(path: str, method: str, around: Around, consequence: str) -> None:
    """Run a method of the class at `path` inside `around`, which takes the same arguments."""
    original = getattr(find(path), method, None)
    if original is None:
        warn_of_missing(f"{path}.{method}", consequence)
        return

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with around(*args, **kwargs):
            return original(*args, **kwargs)

    setattr(find(path), method, wrapped)


def around_new_filters(around: Around) -> None:
    """PEFT makes a convolution's adapter from the class of the layer that it adapts."""
    consequence = "to adapt a convolution, add the adapter first and quantize afterwards"
    for rank in (1, 2, 3):
        _wrap(f"peft.tuners.lora.layer:Conv{rank}d", "update_layer", around, consequence)


def around_copies_to_train(around: Around) -> None:
    """This is where PEFT copies a module of `modules_to_save`."""
    consequence = "layers in modules_to_save must be left in float with `layers=`"
    _wrap("peft.utils:ModulesToSaveWrapper", "update", around, consequence)


def substitute_in_dora_transposes(substitute: Callable[[Any], Any]) -> None:
    """Have DoRA transpose `substitute(weight)`."""
    if (original := find(f"{_DORA}:transpose")) is None:
        warn_of_missing(f"{_DORA}:transpose", "a DoRA may warn that quantized weights stay frozen")
        return

    @wraps(original)
    def transpose(weight: Any, *args: Any, **kwargs: Any) -> Any:
        return original(substitute(weight), *args, **kwargs)

    find(_DORA).transpose = transpose


def around_fusing(around: Around) -> None:
    """diffusers has a `fuse_lora` for a model, and one for a pipeline."""
    for path in (f"{LORA_LOADERS}:PeftAdapterMixin", "diffusers.loaders.lora_base:LoraBaseMixin"):
        _wrap(path, "fuse_lora", around, "a refused fuse_lora may leave an adapter's scale changed")


def replace_lora_forwards(ours: Callable[..., Any]) -> tuple[type, ...]:
    """`ours` is given PEFT's `forward` and then its arguments. Returns the classes."""
    kinds = tuple(filter(None, (find(f"{LORA_LAYERS}:{name}") for name in LORA_CLASSES)))
    if not kinds:
        warn_of_missing(f"{LORA_LAYERS}:Linear")

    def replacement(theirs: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(theirs)
        def forward(layer: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
            return ours(theirs, layer, x, *args, **kwargs)

        return forward

    for kind in kinds:
        kind.forward = replacement(kind.forward)
    return kinds


def chosen_copy(module: Any) -> Any:
    """The module that a wrapper of `modules_to_save` now calls, or None for any other module."""
    if type(module) is not getattr(sys.modules.get("peft.utils"), "ModulesToSaveWrapper", None):
        return None
    copies, names = module.modules_to_save, module.active_adapters
    is_on = names and not module.disable_adapters and all(name in copies for name in names)
    return copies[names[0]] if is_on else module.original_module


def forget_adapters(model: Any) -> None:
    """What PEFT, transformers and diffusers note on a model that holds adapters."""
    vars(model).pop("peft_config", None)
    if vars(model).pop("_hf_peft_config_loaded", None) is not None:
        save_under_own_keys(model)  # and not under those of the last adapter's file
