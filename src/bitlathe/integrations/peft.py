"""A model with PEFT's adapters as one checkpoint. PEFT's own `save_pretrained` omits the base.

model.safetensors    the whole state dict, so that the base and the adapters cannot part
base/                the base model's config
adapters/N/          the config of the Nth adapter
"""

from pathlib import Path
from typing import Any

import accelerate
import peft
import peft.functional
from torch import nn

from bitlathe.integrations.libraries import DIFFUSERS, PEFT, TRANSFORMERS, LoadOptions, library_for
from bitlathe.models.checkpoints import folders
from bitlathe.models.checkpoints.loading import load_into, restore_buffer_types
from bitlathe.models.checkpoints.saving import note_buffer_types, save_state
from bitlathe.models.checkpoints.tensor_files import stored_in
from bitlathe.models.convert import attach_within, settle
from bitlathe.models.recipe import Recipe

_BASE, _ADAPTERS = "base", "adapters"


def attach(model: nn.Module, recipe: Recipe | None) -> None:
    for child in model.children():
        attach_within(child, recipe)


def save(model: Any, folder: Path) -> None:
    save_state(model, folder)
    is_wrapped = isinstance(model, peft.PeftModel)
    base = model.get_base_model() if is_wrapped else model
    library = next((each for each in (TRANSFORMERS, DIFFUSERS) if each.owns(base)), None)
    if library is None:
        return  # like its base, it is loaded with `model=`
    library.adapter.save_architecture(base, folder / _BASE)
    for number, config in enumerate(model.peft_config.values()):
        config.save_pretrained(folder / _ADAPTERS / str(number))
    holders = [model] if is_wrapped else peft.get_layer_status(model)
    adapters = {
        "names": list(model.peft_config),
        "active": list(dict.fromkeys(name for each in holders for name in each.active_adapters)),
        "wrapped": is_wrapped,
    }
    folders.add_to_config(folder, wrapper=PEFT.name, adapters=adapters)
    note_buffer_types(model, folder)


def load(folder: Path, config: dict[str, Any], options: LoadOptions) -> nn.Module:
    fields = config["quantization_config"]
    base_config = folders.config_with_settings(folder / _BASE)
    library = library_for(folder / _BASE, base_config)
    base = library.adapter.skeleton(folder / _BASE, base_config, options)
    try:
        with accelerate.init_empty_weights(include_buffers=False):
            model = _with_adapters(base, folder, **fields["adapters"])
    except (KeyError, TypeError) as error:
        raise ValueError(f"the adapters' config in {folder} is damaged: {error!r}") from error
    stored = stored_in(*folders.weight_files(folder))
    load_into(model, stored, options.mesh, options.dtype or "stored")
    if options.dtype is None:
        restore_buffer_types(model, fields.get("buffer_types", {}))
    settle(model, folders.recipe_in(fields))
    return model


def _with_adapters(
    model: Any, folder: Path, names: list[str], active: list[str], wrapped: bool
) -> nn.Module:
    for number, name in enumerate(names):
        config = peft.PeftConfig.from_pretrained(str(folder / _ADAPTERS / str(number)))
        config.base_model_name_or_path = None
        if isinstance(getattr(config, "init_lora_weights", None), str):
            config.init_lora_weights = True  # methods such as PiSSA would change the base again
        if wrapped and number == 0:
            model = peft.get_peft_model(model, config, name)
        elif hasattr(
            model, "add_adapter"
        ):  # PEFT and the libraries order its arguments differently
            model.add_adapter(*((name, config) if wrapped else (config, name)))
        else:
            peft.inject_adapter_in_model(config, model, name)
    if wrapped and len(active) == 1:
        model.set_adapter(active[0])
    else:
        peft.functional.set_adapter(model, active)
    return model  # type: ignore[no-any-return]
