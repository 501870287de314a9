"""A library's model without its weights, for checkpoints that the library cannot load itself."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from bitlathe.integrations.extras import require
from bitlathe.models.libraries import library_for, library_of


def build_skeleton(folder: Path, config: dict[str, Any], trust_remote_code: bool) -> nn.Module:
    """Its parameters are on the meta device, and its buffers are real."""
    library = library_for(folder, config)
    library.require()
    with require("accelerate", "hf").init_empty_weights(include_buffers=False):
        if library.name == "diffusers":
            return _diffusers_model(config).eval()
        model = _transformers_model(folder, config, trust_remote_code)
    model.tie_weights()  # moving to the meta device made copies
    return model.eval()  # type: ignore[no-any-return]


def _diffusers_model(config: dict[str, Any]) -> nn.Module:
    from bitlathe.integrations.diffusers import required_class

    model: nn.Module = required_class(config).from_config(config)
    return model


def _transformers_model(folder: Path, config: dict[str, Any], trust_remote_code: bool) -> Any:
    import transformers

    from bitlathe.integrations.transformers import required_class

    chosen = required_class(folder, config, trust_remote_code)
    settings = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    vars(settings).pop("quantization_config", None)
    if issubclass(chosen, transformers.PreTrainedModel):
        model = chosen._from_config(settings)
    else:
        model = chosen.from_config(settings, trust_remote_code=True)
    if model.can_generate() and (folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model


def own_keys(model: nn.Module) -> dict[str, str]:
    """The model's key for each key that transformers saves under an older name."""
    if library_of(model) is None or not hasattr(model, "base_model_prefix"):
        return {}
    from transformers.core_model_loading import revert_weight_conversion

    marks = {
        key: torch.empty_like(value, device="meta") for key, value in model.state_dict().items()
    }
    keys = {id(mark): key for key, mark in marks.items()}
    saved = revert_weight_conversion(model, marks)
    return {key: keys[id(mark)] for key, mark in saved.items() if id(mark) in keys}
