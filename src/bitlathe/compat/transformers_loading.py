"""The private names of transformers that loading and saving touch, each with a way round.

Marks that we only set on a model are here too: if transformers stops reading one, it does no harm.
"""

import copy
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe.compat import find, warn_of_missing

_LOADER = "transformers.core_model_loading"
FILE_OPENER = "transformers.modeling_utils:safe_open"
STEP_FINDER = "transformers.modeling_utils:get_model_conversion_mapping"


def mark_as_loaded(tensor: Tensor) -> None:
    """Then the code that initializes new layers leaves its module alone."""
    vars(tensor)["_is_hf_initialized"] = True


def save_under_own_keys(model: nn.Module) -> None:
    """transformers would undo what it did on loading, but bytes cannot be split or permuted."""
    vars(model)["_weight_conversions"] = []


def forget_quantizer(model: Any) -> None:
    for name in ("hf_quantizer", "quantization_method", "_weight_conversions"):
        vars(model).pop(name, None)
    for name in ("quantization_config", "_is_quantized"):
        vars(model.config).pop(name, None)


def unsaved_keys(model: nn.Module) -> Collection[str]:
    """Of tensors that the model computes anew, such as sinusoids."""
    return getattr(model, "_keys_to_ignore_on_save", None) or ()


def save_after_all(model: nn.Module, keys: Collection[str]) -> None:
    if unsaved := unsaved_keys(model):
        vars(model)["_keys_to_ignore_on_save"] = {key for key in unsaved if key not in keys}


def dropped_in_silence(model: nn.Module, keys: Iterable[str]) -> list[str]:
    """Those of a file's keys that the loader may skip without listing them as unexpected."""
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return [key for key in keys if any(re.search(pattern, key) for pattern in patterns)]


def changes_values(step: object) -> bool:
    """Whether this step of the loader merges, splits or permutes tensors, or only renames them."""
    return hasattr(step, "operations")


def renamer(steps: Iterable[Any]) -> Callable[[str], str]:
    """What these steps of the loader call a stored key."""
    steps = copy.deepcopy(list(steps))  # they remember what they have matched
    if not all(hasattr(step, "rename_source_key") for step in steps):
        warn_of_missing(f"{_LOADER}:WeightRenaming.rename_source_key", "loading takes more memory")
        steps = []

    def renamed(key: str) -> str:
        for step in steps:
            key = step.rename_source_key(key)[0]
        return key

    return renamed


def target_of(step: object) -> str | None:
    """The model's key for the tensor that this step is loading."""
    return next(iter(getattr(step, "target_patterns", ())), None)


def steps_that_rewrite(names: Iterable[str], operation: object) -> list[Any]:
    """Only a tensor that passes such a step is written anew when it is offloaded to disk.

    Otherwise the source's floats stay on disk, and are quantized at every call.
    """
    converter = find(path := f"{_LOADER}:WeightConverter")
    if converter is None:
        warn_of_missing(path)
        return []
    return [converter(f"{re.escape(name)}$", name, [operation]) for name in names]


def take_over_sharding(model: nn.Module) -> bool:
    """Have transformers divide nothing itself. False if that cannot be arranged."""
    if possible := hasattr(model, "_resolve_parallel_plans"):
        vars(model)["_resolve_parallel_plans"] = lambda _: ({}, {}, {})
    return possible


def give_back_sharding(model: nn.Module) -> None:
    vars(model).pop("_resolve_parallel_plans", None)


def build(model_class: Any, config: Any) -> Any:
    """A model in its config's float type."""
    if hasattr(model_class, "_from_config"):
        return model_class._from_config(config)
    return model_class(config).to(config.dtype or torch.float32)


def keys_by_saved_name(model: nn.Module) -> dict[str, str]:
    """The model's key for each key that transformers saves under an older name."""
    revert = find(path := f"{_LOADER}:revert_weight_conversion")
    if revert is None:
        warn_of_missing(path, "other quantizers' checkpoints must use the model's own keys")
        return {}
    marks = {
        key: torch.empty_like(value, device="meta") for key, value in model.state_dict().items()
    }
    keys = {id(mark): key for key, mark in marks.items()}
    return {key: keys[id(mark)] for key, mark in revert(model, marks).items() if id(mark) in keys}
