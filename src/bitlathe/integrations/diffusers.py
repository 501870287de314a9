"""The quantizer behind diffusers' `from_pretrained` and `save_pretrained`."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.quantizers import auto, base
from torch import Tensor, nn

from bitlathe.compat.diffusers import drop_from_config
from bitlathe.formats.checksum import checksum_of
from bitlathe.integrations.config import BitlatheConfig, config_for
from bitlathe.integrations.extras import require
from bitlathe.integrations.libraries import DIFFUSERS, LoadOptions
from bitlathe.integrations.loading import (
    Loading,
    Reloading,
    correct_footprint,
    loading_with,
    require_exact_fit,
    require_none_missing,
    require_safetensors,
)
from bitlathe.models.checkpoints import checksums
from bitlathe.models.checkpoints.folders import METHOD
from bitlathe.models.checkpoints.saving import marked_as_quantized, note_buffer_types
from bitlathe.models.checkpoints.tensor_files import stored_in
from bitlathe.models.convert import dequantize
from bitlathe.models.recipe import Recipe

_Quantizer: Any = base.DiffusersQuantizer  # its signatures change from release to release


class BitlatheQuantizer(_Quantizer):  # type: ignore[misc]
    """diffusers calls its methods in the order in which they stand here."""

    is_serializable = True
    is_trainable = True
    is_compileable = True
    use_keep_in_fp32_modules = True
    supports_parallel_loading = False  # threads would share the skeleton's placeholders
    _device_map: object = None
    _dtype = torch.float32
    _files: Sequence[Any] = ()
    _keys: Collection[str] = ()
    _kept_in_float32: Collection[str] = ()
    _loading: Loading | Reloading  # only while loading

    def validate_environment(self, *_: object, device_map: object = None, **__: object) -> None:
        """It is called with the caller's device map, and again once "auto" has been settled."""
        self._device_map = device_map

    def update_torch_dtype(self, torch_dtype: Any) -> Any:
        self._dtype = torch_dtype or torch.float32
        return self._dtype

    def maybe_update_loaded_keys(self, keys: list[str], checkpoint_files: list[Any]) -> list[str]:
        self._keys, self._files = keys, checkpoint_files
        return keys

    def _process_model_before_weight_loading(self, model: Any, **context: Any) -> None:
        self._kept_in_float32 = context.get("keep_in_fp32_modules") or ()
        if not self.pre_quantized:
            self._loading = loading = Loading(model, self.quantization_config._recipe)
            for key in filter(loading.wants, self._keys):
                loading.reserve(key, loading.expected_bytes(key))
            return
        require_safetensors(self._files)
        stored = stored_in(*map(Path, self._files))
        self._loading = Reloading(model, stored, None, self.quantization_config._buffer_types)
        require_none_missing(self._loading.missing)
        self._loading.types = {key: self._type_of(key) for key in stored}
        self._loading.reserve_all(self._dtype)

    def _type_of(self, key: str) -> torch.dtype:
        return (
            self._dtype if set(key.split(".")).isdisjoint(self._kept_in_float32) else torch.float32
        )

    def maybe_update_state_dict(self, state: dict[str, Any]) -> dict[str, Any]:
        """It is given each shard before anything is done with its tensors."""
        if isinstance(loading := self._loading, Loading):
            for key in [key for key in state if loading.wants(key)]:
                floats = state[key].to(self._type_of(key))
                for name, data in loading.convert(key, floats, self._device_map).items():
                    state[name] = data
                    loading.reserve(name, len(data))
        return state

    def _process_model_after_weight_loading(self, model: Any, **_: object) -> None:
        self._loading.place(self._loading.take_placeholders())
        self._loading.finish()
        del self._loading, self._keys, self._files
        attach(model, self.quantization_config._recipe)

    def get_state_dict_and_metadata(
        self, state: dict[str, Tensor], **_: object
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        sums = {key: checksum_of([value]) for key, value in state.items() if not value.is_meta}
        return state, checksums.as_metadata(sums)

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
        drop_from_config(model, "quantization_config")


def required_class(config: dict[str, Any]) -> Any:
    name = str(config["_class_name"])
    known: Any = getattr(diffusers, name, None)
    if diffusers.ModelMixin not in getattr(known, "__mro__", ()):
        raise ValueError(f"diffusers has no model class {name!r}; build it and pass it as `model=`")
    return known


def save(model: Any, folder: Path) -> None:
    with marked_as_quantized(DIFFUSERS, model):
        model.save_pretrained(folder)
    note_buffer_types(model, folder)


def load(folder: Path, config: dict[str, Any], options: LoadOptions) -> Any:
    if options.mesh is not None:
        raise ValueError("a diffusers model cannot be loaded on a device_mesh")
    with loading_with(options):
        model, found = required_class(config).from_pretrained(
            folder, torch_dtype=options.dtype, use_safetensors=True, output_loading_info=True
        )
    require_exact_fit(found)
    return model


def save_architecture(model: Any, folder: Path) -> None:
    """All that `skeleton` needs."""
    model.save_config(folder)


def skeleton(folder: Path, config: dict[str, Any], options: LoadOptions) -> nn.Module:
    """The folder's model with its parameters on the meta device. Its buffers are real."""
    fields = {key: value for key, value in config.items() if key != "quantization_config"}
    with require("accelerate", "diffusers").init_empty_weights(include_buffers=False):
        model: nn.Module = required_class(config).from_config(fields)
    return model


auto.AUTO_QUANTIZER_MAPPING[METHOD] = BitlatheQuantizer
auto.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = BitlatheConfig
