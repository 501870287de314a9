"""The quantizer behind transformers' `from_pretrained` and `save_pretrained`."""

import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from transformers.quantizers import auto, base
from transformers.utils.versions import require_version

from bitlathe.compat import find, replaced_in_this_thread
from bitlathe.compat import transformers_loading as private
from bitlathe.compat.accelerate import offloaded_value
from bitlathe.formats.checksum import checksum_of
from bitlathe.integrations.architectures import required_class
from bitlathe.integrations.config import BitlatheConfig, config_for
from bitlathe.integrations.extras import require
from bitlathe.integrations.libraries import TRANSFORMERS, LoadOptions
from bitlathe.integrations.loading import (
    OPTIONS,
    Loading,
    Reloading,
    correct_footprint,
    loading_with,
    require_exact_fit,
    require_none_missing,
    require_safetensors,
)
from bitlathe.models.checkpoints import checksums
from bitlathe.models.checkpoints.folders import METHOD, require_plausible
from bitlathe.models.checkpoints.saving import marked_as_quantized, note_buffer_types
from bitlathe.models.checkpoints.tensor_files import Stored, stored_in
from bitlathe.models.convert import dequantize
from bitlathe.models.recipe import Recipe
from bitlathe.models.sites import find_sites
from bitlathe.models.wording import first_and_more
from bitlathe.nn._parallel import require_whole
from bitlathe.nn._weight import QuantizedWeight

_Quantizer: Any = base.HfQuantizer  # its signatures change from release to release
_OLDEST = "transformers>=5.27"  # as in the `hf` extra; older loaders skip some of our steps


class _Conversion:
    """The step of transformers' loader that quantizes a float tensor."""

    def __init__(self, loading: Loading) -> None:
        self.loading = loading
        self.device_map: object = None
        self.error: ValueError | None = None

    def __deepcopy__(self, memo: object) -> "_Conversion":
        return self  # the loader copies its steps for every tensor

    def convert(self, tensors: dict[str, Any], **context: Any) -> dict[str, Tensor]:
        converted = {}
        for name, value in tensors.items():
            # Alone, the step gets a pattern for a name. After another step, it gets the key.
            key = context["full_layer_name"] if len(tensors) == 1 else name
            converted[key] = value = value[0] if isinstance(value, list) else value
            if self.loading.wants(key) and value.is_floating_point():
                try:
                    converted |= self.loading.convert(key, value, self.device_map)
                except ValueError as error:  # the loader would bury it in a log
                    self.error = self.error or error
                    converted[key] = self.loading.blanks[key]
        return converted


class BitlatheQuantizer(_Quantizer):  # type: ignore[misc]
    """transformers calls its methods in the order in which they stand here."""

    is_trainable = True
    is_compileable = True
    _device_map: object = None
    # These are set only while loading.
    _loading: Loading | Reloading | None = None
    _conversion: _Conversion | None = None
    _begin_reloading: Any = None
    needs_no_steps = False  # the checkpoint has only keys that the model has too

    def validate_environment(self, *_: object, device_map: object = None, **__: object) -> None:
        """It is called with the caller's device map, and again once "auto" has been settled."""
        self._device_map = device_map
        if self._conversion is not None:
            self._conversion.device_map = device_map

    def update_attn_implementation(self, config: Any) -> Any:
        require_plausible(config.to_dict())  # this is the last word before the model is built
        return config

    def _process_model_before_weight_loading(self, model: Any, **context: Any) -> None:
        require_version(_OLDEST, "bitlathe needs it to load a quantized model.")
        # The skeleton is not tied yet, and a tied weight needs one decision.
        for target, source in model.all_tied_weights_keys.items():
            path, _, name = target.rpartition(".")
            setattr(model.get_submodule(path), name, model.get_parameter_or_buffer(source))
        mesh = self._mesh_for(model, context.get("device_map"))
        if self.pre_quantized:
            files = context.get("checkpoint_files") or ()
            require_safetensors(files, model.config.name_or_path)
            stored = stored_in(*map(Path, files))
            self._begin_reloading = partial(self._reload, model, stored, mesh)
            self.needs_no_steps = stored.keys() <= model.state_dict().keys()
        else:
            self._loading = Loading(model, self.quantization_config._recipe)
            self._conversion = _Conversion(self._loading)
            self._conversion.device_map = self._device_map
        model.initialize_weights = partial(self._initialize_and_place, model)

    def _mesh_for(self, model: Any, device_map: Any) -> object:
        """transformers would cut the flat bytes as if they were the matrix, so take over."""
        asked = getattr(model.config, "distributed_config", None)
        ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        if asked is None or ranks == 1:
            return (OPTIONS.get() or LoadOptions()).mesh
        by_tensor = getattr(asked, "tp_size", 1) == ranks and getattr(asked, "ep_size", 1) == 1
        own_plan = getattr(asked, "tp_plan", None) in (None, "auto")
        if not (
            by_tensor and own_plan and self.pre_quantized and private.take_over_sharding(model)
        ):
            raise ValueError(
                "a quantized model is distributed only from a saved checkpoint, by tensor "
                "parallelism on its own plan: use tp_plan='auto', or "
                "bitlathe.load(folder, device_mesh=mesh)"
            )
        if isinstance(device_map, dict):  # a rank's device must never hold all the placeholders
            device_map.update(dict.fromkeys(device_map, torch.device("cpu")))
        device = (torch.accelerator.current_accelerator(True) or torch.device("cpu")).type
        return init_device_mesh("cpu" if device == "mps" else device, (ranks,))  # mps has no mesh

    def update_weight_conversions(self, steps: list[Any], *_: object) -> list[Any]:
        if self._begin_reloading is not None:
            # A checkpoint holds the model's own tensors, so nothing is left to merge or permute.
            steps = [step for step in steps if not private.changes_values(step)]
            begin, self._begin_reloading = self._begin_reloading, None
            begin(steps)
        elif self._conversion is not None and self._device_map is not None:
            names = self._conversion.loading.attribute_names()
            steps = steps + private.steps_that_rewrite(names, self._conversion)
        return steps

    def _reload(
        self, model: Any, stored: dict[str, Stored], mesh: object, steps: list[Any]
    ) -> None:
        keys = _own_keys(model, stored, steps)
        stored = {own: stored[key] for key, own in keys.items()}
        self._loading = Reloading(model, stored, mesh, self.quantization_config._buffer_types)
        if stored:  # the caller's `state_dict=` has no files
            _check_missing(model, self._loading.missing)
        self._loading.reserve_all(model.config.dtype)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if isinstance(self._loading, Loading) and self._loading.wants(param_name):
            return self._loading.expected_bytes(param_name) / param.numel()
        return param.element_size()

    def param_needs_quantization(self, model: Any, param_name: str, **_: object) -> bool:
        return self._loading is not None and self._loading.wants(param_name)

    def get_quantize_ops(self) -> _Conversion | None:
        return self._conversion

    def get_new_dtype(self, step: object, stored: Any, dtype: Any) -> Any:
        """Here the loader tells which layers it keeps in float32, such as T5's in float16."""
        key = private.target_of(step)
        if isinstance(self._loading, Reloading) and key and dtype and dtype.is_floating_point:
            self._loading.types[key] = dtype
        return super().get_new_dtype(step, stored, dtype)

    def _initialize_and_place(self, model: Any) -> None:
        """Some models write to loaded weights as they initialize the rest, so ours come after."""
        del model.initialize_weights
        assert self._loading is not None
        if self._conversion is not None and self._conversion.error is not None:
            raise self._conversion.error
        placeholders = self._loading.take_placeholders()
        for key in placeholders:
            private.mark_as_loaded(self._loading.blanks[key])
        model.initialize_weights()
        self._loading.place(placeholders)

    def _process_model_after_weight_loading(self, model: Any, **_: object) -> None:
        if "initialize_weights" in vars(model):  # the loader has not called it
            self._initialize_and_place(model)
        if self._loading is not None:
            self._loading.finish()
        self._loading = self._conversion = None
        private.give_back_sharding(model)
        attach(model, self.quantization_config._recipe)

    def is_serializable(self, *_: object, **__: object) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any, **_: object) -> tuple[Any, dict[str, str]]:
        """A tied weight is one tensor under each name, so transformers drops the repeats."""
        require_whole(model)
        state = model.state_dict(keep_vars=True)
        weights = {id(v): v for v in state.values() if isinstance(v, QuantizedWeight)}
        stored = {key: weight._qweight._to_canonical() for key, weight in weights.items()}
        sums: dict[str, int] = {}
        for key, value in state.items():
            if isinstance(value, Tensor):
                state[key] = value = stored[id(value)] if id(value) in stored else value.detach()
                values = offloaded_value(model, key) if value.is_meta else value
                sums |= {} if values is None else {key: checksum_of([values])}
        return state, checksums.as_metadata(sums)

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        model = dequantize(model)
        return model if dtype is None else model.to(dtype)


def _own_keys(model: Any, keys: Iterable[str], steps: list[Any]) -> dict[str, str]:
    """The model's key for each stored one that it has a place for, perhaps under another head."""
    renamed, prefix = private.renamer(steps), f"{model.base_model_prefix}."
    known = {*model.state_dict(), *(p.key for site in find_sites(model) for p in site.places)}
    found = {}
    for key in keys:
        names = (renamed(key), key)
        choices = (
            own for name in names for own in (name.removeprefix(prefix), prefix + name, name)
        )
        if own := next((own for own in choices if own in known), None):
            found[key] = own
    return found


def _check_missing(model: Any, missing: list[str]) -> None:
    """Only another architecture than the one saved may have layers of its own, such as a head."""
    missing = [key for key in missing if key not in private.unsaved_keys(model)]
    body = "" if model.base_model is model else f"{model.base_model_prefix}."
    if type(model).__name__ in (model.config.architectures or ()):
        # A model without a head may have been built without its pooler.
        require_none_missing([key for key in missing if body or not key.startswith("pooler.")])
    if lacking := [key for key in missing if key.startswith((body, "lm_head."))]:
        warnings.warn(
            f"the checkpoint is missing {first_and_more(lacking)}: left random", stacklevel=1
        )


def attach(model: Any, recipe: Recipe | None) -> None:
    # `is_quantized` stays unset: with it transformers refuses casts, which are fine here.
    vars(model).pop("is_quantized", None)
    family: list[Any] = [m for m in model.modules() if isinstance(m, transformers.PreTrainedModel)]
    if recipe is None:
        if isinstance(getattr(model, "hf_quantizer", None), BitlatheQuantizer):
            for member in family:
                private.forget_quantizer(member)
                vars(member).pop("get_memory_footprint", None)
        return
    model.config.quantization_config = config = config_for(recipe)
    parameters = model.named_parameters(remove_duplicate=False)
    # Such as sinusoids, which would return in float.
    private.save_after_all(model, {k for k, v in parameters if isinstance(v, QuantizedWeight)})
    for member in family:
        correct_footprint(member)
        if member.config is model.config:
            member.hf_quantizer = BitlatheQuantizer(config)
            member.quantization_method = config.quant_method
            private.save_under_own_keys(member)


def save(model: Any, folder: Path) -> None:
    with marked_as_quantized(TRANSFORMERS, model):
        model.save_pretrained(folder)
    note_buffer_types(model, folder)


def load(folder: Path, config: dict[str, Any], options: LoadOptions) -> Any:
    with loading_with(options), _skipping_needless_steps():
        model, found = required_class(folder, config, options.trust_remote_code).from_pretrained(
            folder,
            dtype=options.dtype or "auto",
            use_safetensors=True,
            output_loading_info=True,
            trust_remote_code=options.trust_remote_code,
            ignore_mismatched_sizes=True,  # reported below, by name
        )
    require_exact_fit(found)
    return model


def _skipping_needless_steps() -> AbstractContextManager[None]:
    """To look up how a model's keys are renamed, transformers compiles a thousand patterns."""
    theirs = find(private.STEP_FINDER)

    def steps_for(model: Any, *args: Any, **kwargs: Any) -> Any:
        for given in (*args, *kwargs.values()):
            if isinstance(given, BitlatheQuantizer) and given.needs_no_steps:
                return given.update_weight_conversions([])
        return theirs(model, *args, **kwargs)

    return replaced_in_this_thread(private.STEP_FINDER, steps_for, "loading takes longer")


def save_architecture(model: Any, folder: Path) -> None:
    """All that `skeleton` needs."""
    model.config.architectures = [type(model).__name__]
    if model.is_remote_code():
        transformers.dynamic_module_utils.custom_object_save(model, folder, config=model.config)
    model.config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def skeleton(folder: Path, config: dict[str, Any], options: LoadOptions) -> nn.Module:
    """The folder's model with its parameters on the meta device. Its buffers are real."""
    trust = options.trust_remote_code
    chosen = required_class(folder, config, trust)
    settings = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    model = build_empty(chosen, settings, options.dtype)
    if model.can_generate() and (folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model  # type: ignore[no-any-return]


def build_empty(model_class: Any, config: Any, dtype: torch.dtype | None) -> Any:
    vars(config).pop("quantization_config", None)
    config.dtype = dtype or config.dtype
    with require("accelerate", "hf").init_empty_weights(include_buffers=False):
        if issubclass(model_class, transformers.PreTrainedModel):
            model = private.build(model_class, config)
        else:
            model = model_class.from_config(config, trust_remote_code=True)
    model.tie_weights()  # moving to the meta device made copies
    return model


auto.AUTO_QUANTIZER_MAPPING[METHOD] = BitlatheQuantizer
auto.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = BitlatheConfig
