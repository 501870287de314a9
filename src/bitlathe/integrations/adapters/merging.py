"""`merge_adapters`: work out every change first, and only then take PEFT's wrappers off."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe.compat.peft import chosen_copy, forget_adapters
from bitlathe.integrations.adapters.lora import merged_parameters
from bitlathe.integrations.extras import require
from bitlathe.integrations.libraries import TRANSFORMERS
from bitlathe.models.convert import REASONS
from bitlathe.models.pipelines import is_pipeline, require_model
from bitlathe.models.sites import adapt, find_sites
from bitlathe.models.wording import trying_to
from bitlathe.nn._weight import QuantizedWeight

_TRAINED = "it was trained whole, as one of `modules_to_save`"


@dataclass
class _Unwrapping:
    """One of PEFT's wrappers, the plain module that takes its place, and that one's new values."""

    holder: Any
    attribute: str
    plain: nn.Module
    parameters: dict[str, Tensor] = field(default_factory=dict)
    was_trained: bool = False


def merge_adapters(model: Any) -> Any:
    """Merge the active LoRAs into the weights, in place, and return the model without PEFT.

    A quantized weight keeps its codes and takes the change as a low-rank term, so nothing that
    was learnt is rounded away. If an adapter cannot be merged, nothing has changed.

    Args:
        model: A `PeftModel`, whose base model is returned; or a model or pipeline into which
            adapters were loaded, which is returned itself.
    """
    require_model("merge_adapters", model)
    peft = require("peft", None)
    if is_pipeline(model):
        names = getattr(model, "components", ["model"])
        parts = {name: getattr(model, name) for name in names}
    else:
        parts = {"": model}
    root = nn.ModuleDict({n or "model": x for n, x in parts.items() if isinstance(x, nn.Module)})
    with torch.no_grad(), torch.inference_mode(False):
        unwrappings = [each for name in root for each in _planned(peft, root, name)]
    if not unwrappings:
        raise ValueError(f"this {type(model).__name__} has no adapters to merge")
    _keep_ties(unwrappings)

    for each in unwrappings:
        _carry_out(each)
    for module in root.modules():
        forget_adapters(module)
        if TRANSFORMERS.owns(module):
            _note_if_untied(module)
    if not is_pipeline(model):
        return root["model"]
    for name, part in root.items():
        if part is not parts[name]:
            setattr(model, name, part)
    return model


def _planned(peft: Any, root: nn.ModuleDict, name: str) -> Iterator[_Unwrapping]:
    uses = Counter(module for _, module in root.named_modules(remove_duplicate=False))
    start = len(name) + 1 if len(root) == 1 else 0

    def within(holder: nn.Module, attribute: str, path: str) -> Iterator[_Unwrapping]:
        module: Any = getattr(holder, attribute)
        with trying_to("merge", path[start:] or "the adapters"):
            found = _unwrapping(peft, holder, attribute, module)
            if found and found.parameters and uses[found.plain] > uses[module]:
                raise ValueError("the layer under its adapter is used in another place too")
        if found:
            yield found
        inner = found.plain if found else module
        for child, value in inner._modules.items():
            if value is not None:
                yield from within(inner, child, f"{path}.{child}")

    return within(root, name, name)


def _unwrapping(peft: Any, holder: nn.Module, attribute: str, module: Any) -> _Unwrapping | None:
    if isinstance(module, peft.PeftModel | peft.PeftMixedModel):
        for config in map(module.peft_config.get, module.active_adapters):
            if config.is_prompt_learning or config.is_adaption_prompt:
                raise ValueError(f"a {type(config).__name__} adds tokens, which no weight can hold")
        return _Unwrapping(holder, attribute, module.base_model.model)
    if isinstance(module, peft.tuners.tuners_utils.BaseTuner):
        return _Unwrapping(holder, attribute, module.model)
    if (plain := chosen_copy(module)) is not None:
        return _Unwrapping(
            holder, attribute, plain, was_trained=plain is not module.original_module
        )
    if isinstance(module, peft.tuners.tuners_utils.BaseTunerLayer):
        parameters = merged_parameters(peft.tuners.lora.layer, module)
        return _Unwrapping(holder, attribute, module.get_base_layer(), parameters)
    return None


def _keep_ties(unwrappings: list[_Unwrapping]) -> None:
    """Layers that shared a weight and had the same change share the new one."""
    firsts: dict[int, Tensor] = {}
    for each in (each for each in unwrappings if each.parameters):
        new = each.parameters["weight"]
        first = firsts.setdefault(id(each.plain.weight), new)
        if first is not new and torch.equal(_stored(first), _stored(new)):
            each.parameters["weight"] = first


def _stored(weight: Tensor) -> Tensor:
    return weight._packed if isinstance(weight, QuantizedWeight) else weight


def _carry_out(unwrapping: _Unwrapping) -> None:
    plain = unwrapping.plain
    setattr(unwrapping.holder, unwrapping.attribute, plain)
    if unwrapping.parameters:
        plain._parameters.update(unwrapping.parameters)  # type: ignore[arg-type]
        adapt(plain)
    for site in find_sites(plain) if unwrapping.was_trained else ():
        vars(site.main.module).setdefault(REASONS, {})[site.main.attribute] = _TRAINED


def _note_if_untied(model: Any) -> None:
    """transformers would otherwise tie the output head to the embeddings again."""
    if getattr(model.config, "tie_word_embeddings", False):
        head = model.get_output_embeddings()
        if head is not None and head.weight is not model.get_input_embeddings().weight:
            model.config.tie_word_embeddings = False
