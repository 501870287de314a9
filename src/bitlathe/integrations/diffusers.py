"""The quantizer behind diffusers' `from_pretrained` and `save_pretrained`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import diffusers
from diffusers.quantizers import auto, base
from torch import Tensor

from bitlathe.integrations.config import BitlatheConfig, config_for
from bitlathe.integrations.loading import (
    Loading,
    correct_footprint,
    require_complete,
    require_no_offload,
    require_safetensors,
)
from bitlathe.models.checkpoints.folders import METHOD
from bitlathe.models.convert import dequantize
from bitlathe.models.recipe import Recipe

_Quantizer: Any = base.DiffusersQuantizer  # its signatures change from release to release


class BitlatheQuantizer(_Quantizer):  # type: ignore[misc]
    is_serializable = True
    is_trainable = True
    is_compileable = True
    use_keep_in_fp32_modules = True
    _loading: Loading  # only while loading
    _files: Sequence[Any] = ()

    def validate_environment(self, *_: object, **context: Any) -> None:
        require_no_offload(context.get("device_map"))

    def maybe_update_loaded_keys(self, keys: list[str], checkpoint_files: list[Any]) -> list[str]:
        if self.pre_quantized:
            require_safetensors(checkpoint_files)
            self._files = checkpoint_files
        return keys

    def _process_model_before_weight_loading(self, model: Any, **_: object) -> None:
        recipe = None if self.pre_quantized else self.quantization_config._recipe
        self._loading = Loading(model, recipe, self._files)

    def maybe_update_state_dict(self, state: dict[str, Any]) -> dict[str, Any]:
        """Read stored weights here: next, the loader casts every tensor to the model's type."""
        if self.pre_quantized:
            for key in [key for key, value in state.items() if self._loading.wants(key, value)]:
                self._loading.place(key, state.pop(key))
        return state

    def check_if_quantized_param(
        self, model: Any, value: Tensor, key: str, *_: object, **__: object
    ) -> bool:
        return not self.pre_quantized and self._loading.wants(key)

    def create_quantized_param(
        self, model: Any, value: Tensor, key: str, device: Any, *_: object, **__: object
    ) -> None:
        self._loading.place(key, value.to(device))

    def _process_model_after_weight_loading(self, model: Any, **_: object) -> None:
        self._loading.finish()
        del self._loading
        attach(model, self.quantization_config._recipe)

    def dequantize(self, model: Any) -> Any:
        return dequantize(model)


def attach(model: Any, recipe: Recipe | None) -> None:
    # `is_quantized` stays unset: with it diffusers refuses casts, which are fine here.
    vars(model).pop("is_quantized", None)
    if recipe is not None:
        config = config_for(recipe)
        model.register_to_config(quantization_config=config)
        model.hf_quantizer = BitlatheQuantizer(config)
        model.quantization_method = config.quant_method
        correct_footprint(model)
    elif isinstance(getattr(model, "hf_quantizer", None), BitlatheQuantizer):
        del model.hf_quantizer, model.quantization_method, model.get_memory_footprint
        fields = {key: value for key, value in model.config.items() if key != "quantization_config"}
        model._internal_dict = type(model.config)(fields)


def required_class(config: dict[str, Any]) -> Any:
    name = str(config["_class_name"])
    known: Any = getattr(diffusers, name, None)
    if diffusers.ModelMixin not in getattr(known, "__mro__", ()):
        raise ValueError(f"diffusers has no model class {name!r}; build it and pass it as `model=`")
    return known


def load(folder: Path, config: dict[str, Any], trust_remote_code: bool, mesh: object) -> Any:
    if mesh is not None:
        raise ValueError("a diffusers model cannot be loaded on a device_mesh")
    model, found = required_class(config).from_pretrained(
        folder, use_safetensors=True, output_loading_info=True
    )
    require_complete(folder, found)
    return model


auto.AUTO_QUANTIZER_MAPPING[METHOD] = BitlatheQuantizer
auto.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = BitlatheConfig
