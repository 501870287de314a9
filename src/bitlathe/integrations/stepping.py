"""A compiled language model's next logits, from a replay of its last step where that is safe."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from bitlathe.graph.caches import POSITIONS
from bitlathe.graph.replay import Replay
from bitlathe.graph.watching import ModelCall, watching
from bitlathe.integrations.decoding import cache_in

Array = np.ndarray[Any, Any]

# How each tensor among a step's keywords follows from the last one and the new tokens.
_ADVANCES: dict[str, Callable[[Array, Array], Array]] = {
    "input_ids": lambda _, tokens: tokens,
    "position_ids": lambda last, _: last + 1,
    "cache_position": lambda last, _: last + 1,
    "attention_mask": lambda last, tokens: np.hstack([last, np.ones_like(tokens, last.dtype)]),
}


class Stepper:
    """Use it in a `with` block, at whose end the cache is up to date."""

    def __init__(self, step: ModelCall) -> None:
        model, keywords = step.model, step.keywords
        self._model, self._keywords, self._layers = model, dict(keywords), cache_in(keywords).layers
        self._arrays = {name: keywords[name].numpy() for name in _tensors_in(keywords)}
        self._replay: Replay | None = None
        self._window = min(getattr(layer, "sliding_window", np.inf) for layer in self._layers)
        self._places: dict[int, str] = {}  # which of the plan's arguments is which keyword
        self._weights = _fixed_tensors(model)
        self._follow(step)

    @staticmethod
    def suits(keywords: dict[str, Any]) -> bool:
        """Whether this is a step of one token, and nothing but its tensors and its cache change."""
        tensors, layers = _tensors_in(keywords), getattr(cache_in(keywords), "layers", None)
        return (
            "input_ids" in tensors
            and tensors["input_ids"].shape[1:] == (1,)
            and all(name in _ADVANCES and x.is_cpu for name, x in tensors.items())
            and not any(x.is_floating_point() or x.dim() > 2 for x in tensors.values())
            and not any(isinstance(value, dict | list | tuple) for value in keywords.values())
            and bool(layers)
            and all(type(x) in (DynamicLayer, DynamicSlidingWindowLayer) for x in layers or ())
        )

    def __enter__(self) -> "Stepper":
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def logits(self, tokens: Array) -> Tensor:
        """After these `[batch, 1]` tokens. The next call may overwrite the result."""
        for name, last in self._arrays.items():
            self._arrays[name] = _ADVANCES[name](last, tokens)
            self._keywords[name] = torch.from_numpy(self._arrays[name])
        if self._replay is not None and self._replay.positions + 1 < self._window:
            inputs = {index: self._keywords[name] for index, name in self._places.items()}
            if (logits := self._replay.step(inputs)) is not None:
                return logits  # type: ignore[no-any-return]
        self._close()
        with watching() as watch:
            logits = self._model(**self._keywords).logits
        if watch.last is not None:
            self._follow(watch.last)
        return logits  # type: ignore[no-any-return]

    def _follow(self, step: ModelCall) -> None:
        """Start a replay if the plan went from the keywords to the logits and caches, alone."""
        run, logits = step.run, step.output.logits
        names = {id(self._keywords[name]): name for name in self._arrays}
        caches = [x for layer in self._layers for x in (layer.keys, layer.values) if x is not None]
        grown = {run.frame.tensors[new].data_ptr() for _, new in run.plan.caches}
        known = (
            self._weights | names.keys() | {id(run.frame.tensors[x]) for x, _ in run.plan.caches}
        )
        lengths = {cache.size(POSITIONS) for cache in caches}
        others = [x for x in run.results if x is not logits and isinstance(x, Tensor)]
        if (
            self._weights
            and len(lengths) == 1
            and len(logits) + 1 < min(lengths) < self._window - 1  # lengths are told by their value
            and {cache.data_ptr() for cache in caches} == grown == {x.data_ptr() for x in others}
            and all(id(run.arguments[index]) in known for index in run.plan.entries)
            and any(x is logits for x in run.results)
        ):
            self._places = {n: names[id(x)] for n, x in enumerate(run.arguments) if id(x) in names}
            self._replay = Replay(run, next(n for n, x in enumerate(run.results) if x is logits))

    def _close(self) -> None:
        replay, self._replay = self._replay, None
        if replay is None:
            return
        caches = replay.close()
        for layer in self._layers:
            if layer.keys is not None:
                layer.keys, layer.values = (
                    caches[x.data_ptr()] for x in (layer.keys, layer.values)
                )
            if hasattr(layer, "cumulative_length"):
                layer.cumulative_length = replay.positions


def _fixed_tensors(model: nn.Module) -> set[int]:
    """The identities of its weights and buffers; none if it has hooks, which must see each step."""
    modules, found = [model], set[int]()
    for module in modules:  # `modules()` would spell out every name
        if module._forward_hooks or module._forward_pre_hooks:
            return set()
        found.update(map(id, module._parameters.values()), map(id, module._buffers.values()))
        modules += [child for child in module._modules.values() if child is not None]
    return found


def _tensors_in(keywords: dict[str, Any]) -> dict[str, Tensor]:
    return {name: value for name, value in keywords.items() if isinstance(value, Tensor)}
