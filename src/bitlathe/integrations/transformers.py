"""The quantizer behind transformers' `from_pretrained` and `save_pretrained`."""

import re
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from transformers.quantizers import auto, base
from transformers.utils.versions import require_version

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
from bitlathe.nn._hooks import quantized_parameters
from bitlathe.nn._parallel import require_whole
from bitlathe.nn._weight import QuantizedWeight

_Quantizer: Any = base.HfQuantizer  # its signatures change from release to release
_OLDEST = "transformers>=5.27"  # as in the `hf` extra; older loaders skip some of our steps
_MESH: ContextVar[object] = ContextVar("mesh", default=None)  # from `load` to the quantizer


class _Conversion:
    """The step of transformers' loader that makes a quantized weight."""

    def __init__(self, loading: Loading) -> None:
        self.loading = loading
        self.error: ValueError | None = None

    def __deepcopy__(self, memo: object) -> "_Conversion":
        return self  # the loader copies its steps for every tensor

    def convert(self, tensors: dict[str, Any], model: Any, **context: Any) -> dict[str, Tensor]:
        converted = {}
        for name, value in tensors.items():
            # Alone, the step gets a pattern for a name. After another step, it gets the key.
            key = context["full_layer_name"] if len(tensors) == 1 else name
            converted[key] = value = value[0] if isinstance(value, list) else value
            if self.loading.wants(key, value):
                try:
                    converted[key] = self.loading.convert(key, value)
                except ValueError as error:  # the loader would bury it in a log
                    self.error = self.error or error
                    converted[key] = model.get_parameter(key)
        return converted

    def initialize_the_rest(self, model: Any) -> None:
        """The loader's next step. Some models write to loaded weights here, so hide ours."""
        if self.error is not None:
            raise self.error
        hidden = [(module, quantized_parameters(module)) for module in model.modules()]
        for module, weights in hidden:
            module._parameters.update({name: _stand_in(weight) for name, weight in weights.items()})
        type(model).initialize_weights(model)
        for module, weights in hidden:
            module._parameters.update(weights)


def _stand_in(weight: Tensor) -> Tensor:
    blank = torch.nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype, device="meta"))
    vars(blank)["_is_hf_initialized"] = True
    return blank


class BitlatheQuantizer(_Quantizer):  # type: ignore[misc]
    is_trainable = True
    is_compileable = True
    _conversion: _Conversion | None = None  # only while loading

    def is_serializable(self, *_: object, **__: object) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **context: Any) -> None:
        require_version(_OLDEST, "bitlathe needs it to load a quantized model.")
        require_no_offload(context.get("device_map"))
        files = context.get("checkpoint_files") or ()
        if self.pre_quantized:
            require_safetensors(files, model.config.name_or_path)
        # The skeleton is not tied yet, and a tied weight needs one decision.
        for target, source in model.all_tied_weights_keys.items():
            path, _, name = target.rpartition(".")
            setattr(model.get_submodule(path), name, model.get_parameter_or_buffer(source))
        recipe = None if self.pre_quantized else self.quantization_config._recipe
        self._conversion = _Conversion(Loading(model, recipe, files, self._mesh_for(model)))
        model.initialize_weights = partial(self._conversion.initialize_the_rest, model)

    def _mesh_for(self, model: Any) -> object:
        """transformers would cut the flat bytes as if they were the matrix, so take over."""
        asked = getattr(model.config, "distributed_config", None)
        ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        if asked is None or ranks == 1:
            return _MESH.get()
        by_tensor = getattr(asked, "tp_size", 1) == ranks and getattr(asked, "ep_size", 1) == 1
        own_plan = getattr(asked, "tp_plan", None) in (None, "auto")
        can_take_over = self.pre_quantized and hasattr(model, "_resolve_parallel_plans")
        if not (by_tensor and own_plan and can_take_over):
            raise ValueError(
                "a quantized model is distributed only from a saved checkpoint, by tensor "
                "parallelism on its own plan: use tp_plan='auto', or "
                "bitlathe.load(folder, device_mesh=mesh)"
            )
        model._resolve_parallel_plans = lambda _: ({}, {}, {})
        device = (torch.accelerator.current_accelerator() or torch.device("cpu")).type
        return init_device_mesh("cpu" if device == "mps" else device, (ranks,))  # mps has no mesh

    def param_needs_quantization(self, model: Any, param_name: str, **_: object) -> bool:
        if self.pre_quantized or self._conversion is None:
            return False  # which also has the loader check the shapes of float tensors
        return self._conversion.loading.wants(param_name)

    def get_quantize_ops(self) -> _Conversion | None:
        return self._conversion

    def update_weight_conversions(self, conversions: list[Any], *_: object) -> list[Any]:
        """Checkpoints hold the model's own tensors, so nothing is left to merge or permute."""
        from transformers.core_model_loading import WeightConverter  # it imports the quantizers

        if not self.pre_quantized or self._conversion is None:
            return conversions
        names = sorted({key.rpartition(".")[2] for key in self._conversion.loading.weight_keys()})
        steps: Any = [self._conversion]
        ours = [WeightConverter(f"{re.escape(name)}$", name, steps) for name in names]
        return [step for step in conversions if not isinstance(step, WeightConverter)] + ours

    def _process_model_after_weight_loading(self, model: Any, **_: object) -> None:
        conversion, self._conversion = self._conversion, None
        if conversion is not None:
            del model.initialize_weights
            vars(model).pop("_resolve_parallel_plans", None)
            if conversion.error is not None:
                raise conversion.error
            conversion.loading.finish()
        attach(model, self.quantization_config._recipe)

    def get_state_dict_and_metadata(self, model: Any, **_: object) -> tuple[Any, dict[str, str]]:
        """A tied weight is one tensor under each name, so transformers drops the repeats."""
        require_whole(model)
        state = model.state_dict(keep_vars=True)
        weights = {id(v): v for v in state.values() if isinstance(v, QuantizedWeight)}
        stored = {key: weight._qweight._to_canonical() for key, weight in weights.items()}
        for key, value in state.items():
            if isinstance(value, Tensor):
                state[key] = stored[id(value)] if id(value) in stored else value.detach()
        return state, {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        model = dequantize(model)
        return model if dtype is None else model.to(dtype)


def attach(model: Any, recipe: Recipe | None) -> None:
    # `is_quantized` stays unset: with it transformers refuses casts, which are fine here.
    vars(model).pop("is_quantized", None)
    family: list[Any] = [m for m in model.modules() if isinstance(m, transformers.PreTrainedModel)]
    if recipe is None:
        if isinstance(getattr(model, "hf_quantizer", None), BitlatheQuantizer):
            for member in family:
                for name in ("hf_quantizer", "quantization_method", "_weight_conversions"):
                    vars(member).pop(name, None)
                vars(member).pop("get_memory_footprint", None)
                for name in ("quantization_config", "_is_quantized"):
                    vars(member.config).pop(name, None)
        return
    model.config.quantization_config = config = config_for(recipe)
    if unsaved := model._keys_to_ignore_on_save:  # such as sinusoids, which would return in float
        state = model.state_dict(keep_vars=True)
        kept = (key for key in unsaved if not isinstance(state.get(key), QuantizedWeight))
        model._keys_to_ignore_on_save = type(unsaved)(kept)
    for member in family:
        correct_footprint(member)
        if member.config is model.config:
            member.hf_quantizer = BitlatheQuantizer(config)
            member.quantization_method = config.quant_method
            member._weight_conversions = []  # bytes cannot be split as the original tensors were


def required_class(folder: Path, config: dict[str, Any], trust_remote_code: bool) -> Any:
    model_class = named_class(config, trust_remote_code)
    name = _architecture(config)
    if model_class is None and any(code.endswith(f".{name}") for code in _loaders(config).values()):
        raise ValueError(
            f"{folder} needs its own Python code for {name}; if you trust it, pass "
            "trust_remote_code=True (--trust-remote-code on the command line)"
        )
    if model_class is None:
        raise ValueError(
            f"transformers has no model class {name!r}; build it and pass it as `model=`"
        )
    return model_class


def load(folder: Path, config: dict[str, Any], trust_remote_code: bool, mesh: object) -> Any:
    model_class = required_class(folder, config, trust_remote_code)
    token = _MESH.set(mesh)
    try:
        model, found = model_class.from_pretrained(
            folder,
            use_safetensors=True,
            output_loading_info=True,
            trust_remote_code=trust_remote_code,
            ignore_mismatched_sizes=True,  # reported below, by name
        )
    finally:
        _MESH.reset(token)
    require_complete(folder, found)
    return model


def named_class(config: dict[str, Any], trust_remote_code: bool) -> Any:
    """What loads the architecture that the config names, or None. The model's own code is first."""
    name = _architecture(config)
    loaders = _loaders(config) if trust_remote_code else {}
    for loader, code in loaders.items():
        if code.endswith(f".{name}"):
            return getattr(transformers, loader)
    known = getattr(transformers, name, None)
    if isinstance(known, type) and issubclass(known, transformers.PreTrainedModel):
        return known
    return next((getattr(transformers, loader) for loader in loaders), None)


def _architecture(config: dict[str, Any]) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def _loaders(config: dict[str, Any]) -> dict[str, str]:
    """The auto classes for which the model brings code of its own, and that code's name."""
    remote = config.get("auto_map")
    return {
        loader: str(code)
        for loader, code in (remote.items() if isinstance(remote, dict) else ())
        if loader.startswith("AutoModel") and hasattr(transformers, loader)
    }


auto.AUTO_QUANTIZER_MAPPING[METHOD] = BitlatheQuantizer
auto.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = BitlatheConfig
