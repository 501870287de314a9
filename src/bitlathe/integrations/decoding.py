"""Keeps the decode steps of transformers' models alike, so that one graph serves them all."""

import sys
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe.graph.caches import POSITIONS, extended, strides_for

CACHE_KEYWORDS = ("cache", "past_key_values")


class TransformersDecoding:
    def adopt(self, module: nn.Module) -> bool:
        mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", ())
        if isinstance(module, mixin):
            import_module("bitlathe.integrations.generation")  # which joins `generate()`
        return isinstance(module, mixin)

    def prepare(self, keywords: dict[str, Any]) -> bool:
        cache = cache_in(keywords)
        cache = getattr(cache, "self_attention_cache", cache)
        if not hasattr(cache, "layers") or getattr(cache, "is_compileable", False):
            return True
        layers = [layer for layer in cache.layers if _is_filled(getattr(layer, "keys", None))]
        if not layers:  # a prompt's time goes to the kernels, and tracing it would double the wait
            return False
        first = layers[0].keys
        if first.shape[POSITIONS] == 1:
            return False  # Dynamo would trace this length by itself
        if first.stride() != strides_for(first.shape):  # after a prompt, or beams were reordered
            for layer in layers:
                layer.keys, layer.values = _growable(layer.keys), _growable(layer.values)
        return True


def cache_in(keywords: dict[str, Any]) -> Any:
    return next((keywords[name] for name in CACHE_KEYWORDS if keywords.get(name) is not None), None)


def _is_filled(keys: object) -> bool:
    return isinstance(keys, Tensor) and keys.dim() == 4 and keys.is_cpu and keys.numel() > 0


def _growable(cache: Tensor) -> Tensor:
    cache = extended(cache, cache.size(POSITIONS))
    # Otherwise a prompt as long as a head is deep would be taken to always be so.
    torch._dynamo.mark_static(cache, [1, 3])
    return cache
