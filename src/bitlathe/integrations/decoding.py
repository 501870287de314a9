"""Keeps the decode steps of transformers' models alike, so that one graph serves them all."""

import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe.graph.caches import POSITIONS, extended, strides_for

CACHE_KEYWORDS = ("cache", "past_key_values")
_INTERFACES = {
    "ALL_ATTENTION_FUNCTIONS": "modeling_utils",
    "ALL_MASK_ATTENTION_FUNCTIONS": "masking_utils",
    "ALL_EXPERTS_FUNCTIONS": "integrations.moe",
}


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

    def registries(self) -> list[dict[str, Any]]:
        interfaces = [
            getattr(import_module(f"transformers.{module}"), name)
            for name, module in _INTERFACES.items()
        ]
        return [table for x in interfaces for table in (x._global_mapping, x._local_mapping)]

    def adopt(self, module: Any) -> bool:
        if generates := bool(module.can_generate()):
            import_module("bitlathe.integrations.generation")  # which joins `generate()`
        return generates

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
        if not layers:
            return length != 1
        first = layers[0].keys
        if first.shape[POSITIONS] == 1:
            return False
        if first.stride() != strides_for(first.shape):  # after a prompt, or beams were reordered
            for layer in layers:
                layer.keys, layer.values = _growable(layer.keys), _growable(layer.values)
        return True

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


def _growable(cache: Tensor) -> Tensor:
    cache = extended(cache, cache.size(POSITIONS))
    # Otherwise Dynamo would take a prompt as long as a head is deep to always be so.
    for axis in (1, 3):  # a list of them fails while another thread is tracing
        torch._dynamo.mark_static(cache, axis)
    return cache
