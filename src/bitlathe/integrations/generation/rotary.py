"""Rotary positions whose frequencies change once a text grows long: dynamic RoPE and LongRoPE.

Such a module looks at its positions on every call, which no graph can do. But up to its original
length it is an ordinary one, so it is traced as that, and longer calls are left to transformers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


def _changing(model: nn.Module) -> list[Any]:
    return [
        module
        for module in model.modules()
        if vars(module).get("rope_type") in ("dynamic", "longrope")
        and hasattr(module, "original_inv_freq")
    ]


def steady_length(model: nn.Module) -> int | None:
    """The longest text for which its frequencies stay as they began. None if they always do."""
    return min(map(_steady_length, _changing(model)), default=None)


def _steady_length(module: Any) -> int:
    if module.rope_type == "longrope":
        return int(module.config.rope_parameters["original_max_position_embeddings"])
    # After a long text it has to see a short one itself, which is what resets it.
    has_grown = module.max_seq_len_cached != module.original_max_seq_len
    return 0 if has_grown else int(module.original_max_seq_len)


@contextmanager
def held_steady(model: nn.Module) -> Iterator[None]:
    """Only for a copy of a model: other threads would see the change."""
    before = [(module, module.rope_type, module.inv_freq) for module in _changing(model)]
    for module, *_ in before:
        module.rope_type, module.inv_freq = "default", module.original_inv_freq
    try:
        yield
    finally:
        for module, kind, frequencies in before:
            module.rope_type, module.inv_freq = kind, frequencies
