"""What `compile` needs to know of transformers' models.

Where transformers' own token loop runs, its steps are kept alike, so that they share a graph.
"""

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from bitlathe.compat import warn_of_missing
from bitlathe.compat.transformers import (
    SLOWER,
    can_take_over_generation,
    keep_fake_tensors_out_of_caches,
    registries,
)
from bitlathe.graph.compiled import GenerationOptions
from bitlathe.graph.inputs import POSITIONS
from bitlathe.integrations.generation import CACHE_KEYWORDS


class TransformersDecoding:
    def owns(self, module: nn.Module) -> bool:
        base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
        return isinstance(module, base)

    def entry_points(self, model: nn.Module) -> Iterator[nn.Module]:
        owned: Iterator[Any] = filter(self.owns, model.modules())
        for module in (each for each in owned if each.can_generate()):
            yield module
            if module.config.is_encoder_decoder:
                yield module.get_encoder()

    def registries(self) -> list[dict[str, Any]] | None:
        return registries()

    def adopt(self, module: Any) -> bool:
        keep_fake_tensors_out_of_caches()
        return bool(module.can_generate())

    def take_over_generation(self, module: Any, options: GenerationOptions) -> None:
        if not can_take_over_generation():
            return
        try:
            from bitlathe.integrations.generation.generate import install
        except (ImportError, AttributeError) as error:
            warn_of_missing(f"transformers.generation of the expected kind ({error})", SLOWER)
            return
        if module.can_generate():
            install(module, options)

    def prepare(self, keywords: dict[str, Any]) -> bool:
        layers = _filled_layers(keywords)
        if layers is None:
            return True
        tokens = keywords.get("input_ids", keywords.get("decoder_input_ids"))
        length = tokens.shape[-1] if isinstance(tokens, Tensor) else None
        # Each number would need a graph of its own, and assisted generation asks for many.
        if type(kept := keywords.get("logits_to_keep")) is int and kept > 1:
            if kept != length:
                return False
            keywords["logits_to_keep"] = 0  # all
        # A length of one would need a graph of its own, for one step.
        return layers[0].keys.shape[POSITIONS] != 1 if layers else length != 1

    def is_prompt(self, keywords: dict[str, Any]) -> bool:
        return _filled_layers(keywords) == []


def cache_in(keywords: dict[str, Any]) -> Any:
    return next((keywords[name] for name in CACHE_KEYWORDS if keywords.get(name) is not None), None)


def _filled_layers(keywords: dict[str, Any]) -> list[Any] | None:
    """None unless the call has a cache that grows."""
    cache = cache_in(keywords)
    cache = getattr(cache, "self_attention_cache", cache)
    if not hasattr(cache, "layers") or getattr(cache, "is_compileable", False):
        return None
    return [layer for layer in cache.layers if _is_filled(getattr(layer, "keys", None))]


def _is_filled(keys: object) -> bool:
    return isinstance(keys, Tensor) and keys.dim() == 4 and keys.is_cpu and keys.numel() > 0
