"""A transformers model as a `Decoder`: one graph for every prompt, batch and step."""

import inspect
import threading
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_outputs import BaseModelOutput

from bitlathe.compat import transformers as compat
from bitlathe.compat.dynamo import compile_lock
from bitlathe.formats.pages import CACHE_FORMATS, RUN_FIELDS, HeadLayout
from bitlathe.generation.batch import PASS_TOKENS
from bitlathe.generation.cache import CacheLayout, KVCache
from bitlathe.generation.decoder import SPARE, Architecture, Decoder, Feed, PassInputs
from bitlathe.graph import interrupts
from bitlathe.graph.eager import reason_of
from bitlathe.graph.inputs import Inputs
from bitlathe.graph.plan import Plan
from bitlathe.graph.replay import Replay
from bitlathe.graph.saved import store
from bitlathe.graph.snapshots import Snapshot
from bitlathe.graph.traced import Traced
from bitlathe.integrations.generation import DeclinedError, require
from bitlathe.integrations.generation.rotary import held_steady, steady_length
from bitlathe.integrations.generation.stand_ins import IMPLEMENTATION, Layer, Tracing, Unknown

_MOST_STATES = 8  # of one model, that each get a graph
_CONTEXTS = ("max_target_positions", "max_position_embeddings")
_LARGEST_DRIFT = 0.05  # between a token's logits in two passes; more is no matter of rounding


class SourceShape(NamedTuple):
    """Of an encoder's output: its width and type, and each layer's key heads and depths."""

    width: int
    dtype: torch.dtype
    layers: tuple[tuple[int, int, int], ...]


def windows_of(cache: Any) -> tuple[int | None, ...]:
    """Of each layer of one of transformers' caches."""
    require(type(cache) is transformers.DynamicCache, f"its cache is a {type(cache).__name__}")
    require(not cache.offloading, "its cache is offloaded")
    for layer in cache.layers:
        is_plain = type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
        require(is_plain, f"its cache has a {type(layer).__name__}")
        require(not getattr(layer, "record_past", False), "its cache records its past")
    return tuple(getattr(layer, "sliding_window", None) for layer in cache.layers)


def new_cache(model: Any) -> Any:
    return transformers.DynamicCache(config=model.config.get_text_config(decoder=True))


def _takes(model: Any, name: str) -> bool:
    return name in inspect.signature(type(model).forward).parameters


def _prefix(model: Any) -> str:
    return "decoder_" if model.config.is_encoder_decoder else ""


def takes_positions(model: Any) -> bool:
    return _takes(model, f"{_prefix(model)}position_ids")


class _Pass(nn.Module):
    """Only a copy of it ever runs, on fake tensors. Besides logits it returns what it found out."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model

    def forward(
        self, inputs: PassInputs, format: str, windows: tuple[Any, ...], source: SourceShape | None
    ) -> tuple[Any, ...]:
        model, prefix, is_ragged = self.model, _prefix(self.model), takes_positions(self.model)
        follows_sdpa = compat.attention_implementation(model.config.get_text_config()) == "sdpa"
        tracing = Tracing(CACHE_FORMATS[format], inputs.runs, inputs.source_runs, follows_sdpa)
        past = Unknown() if is_ragged else inputs.past.shape[0] - SPARE
        layers = [Layer(index, past, window is not None) for index, window in enumerate(windows)]
        keywords = {f"{prefix}input_ids": inputs.tokens, "cache": transformers.Cache(layers=layers)}
        if is_ragged:
            keywords[f"{prefix}position_ids"] = inputs.positions
            keywords[f"{prefix}attention_mask"] = torch.ones_like(inputs.tokens)
        if picks := is_ragged and _takes(model, "logits_to_keep"):
            keywords["logits_to_keep"] = inputs.wanted
        with tracing.active(), compat.attending_with(model, IMPLEMENTATION), held_steady(model):
            if source is not None:
                keywords |= _source_keywords(keywords["cache"], source, inputs)
            logits = model(**keywords, use_cache=True, return_dict=True).logits
        found = tracing.layout.layers
        require(found and not tracing.unwritten, "its attention is not transformers' interface")
        require(all(x.window == windows[n] for n, x in found.items()), "its windows are unusual")
        require(not (is_ragged and tracing.has_bias), "it has both positions and a bias")
        require(logits.dim() == 3, "it has several heads")
        logits = logits.flatten(0, 1).float()
        dtype = next(x.keys.dtype for x in layers if x.keys is not None)
        layouts = _listed(tracing.layout), _listed(tracing.source_layout)
        logits = logits if picks else logits[inputs.wanted]
        return logits, layouts, tracing.hides_source_padding, dtype


def _source_keywords(cache: Any, source: SourceShape, inputs: PassInputs) -> dict[str, Any]:
    """A model that has cached its source's keys and values needs only the shape of the rest."""
    batch, length = inputs.tokens.shape[0], inputs.source.shape[0]
    layers = [Layer(index, 1) for index in range(len(source.layers))]
    for layer, (heads, *depths) in zip(layers, source.layers, strict=True):
        rows = (torch.empty(batch, heads, length, depth, dtype=source.dtype) for depth in depths)
        layer.hold(*rows, is_source=True)
    states = torch.full((batch, length, source.width), torch.nan, dtype=source.dtype)
    return {
        "cache": transformers.EncoderDecoderCache(cache, transformers.Cache(layers=layers)),
        "encoder_outputs": BaseModelOutput(last_hidden_state=states),
        "attention_mask": torch.ones(batch, length, dtype=torch.long),
    }


def _listed(layout: CacheLayout) -> tuple[tuple[Any, ...], ...]:
    """As plain numbers, which a graph can return."""
    return tuple(
        (index, x.heads, x.layout.depth, x.layout.value_depth, x.window)
        for index, x in layout.layers.items()
    )


def _layout(listed: tuple[tuple[Any, ...], ...], format: str) -> CacheLayout:
    layout = CacheLayout()
    for index, heads, depth, value_depth, window in listed:
        layout.add(index, heads, HeadLayout(CACHE_FORMATS[format], depth, value_depth), window)
    return layout


def _example(rows: int, tokens: int, wanted: int, runs: int, past: int) -> PassInputs:
    shapes = [(rows, tokens)] * 2 + [(wanted,), *((runs + n, len(RUN_FIELDS)) for n in (0, 2))]
    lengths = (torch.empty(past + n, dtype=torch.uint8) for n in (0, 2))
    return PassInputs(*(torch.zeros(shape, dtype=torch.int64) for shape in shapes), *lengths)


@dataclass
class TracedPass:
    traced: Traced
    architecture: Architecture
    hides_source_padding: bool
    cache_dtype: torch.dtype  # that the model gives its keys

    def decoder(self, weights: list[Tensor]) -> Decoder:
        if isinstance(plan := self.traced.plan(), str):
            raise DeclinedError(plan)
        replay = Replay(self.traced, plan, weights)
        return Decoder(self.architecture, lambda *inputs: replay(*inputs)[0])


class Decoders:
    """One model's graphs, each kept for as long as the model stays as it was traced."""

    def __init__(self, model: nn.Module) -> None:
        self.model: Any = model
        self._pass, self._lock = _Pass(model), threading.Lock()
        self._snapshot: Snapshot | None = None
        self._steady_length: int | None = None
        self._by_state: dict[Hashable, dict[Hashable, TracedPass | str]] = {}
        self._graphs: dict[Hashable, TracedPass | str] = {}  # of the present state, or why none

    def require_traceable(self) -> Snapshot:
        """Quick: it traces nothing, but remembers what has failed."""
        with self._lock:
            if self._snapshot is None or not self._snapshot.is_current():
                registries = compat.registries()
                require(registries is not None, "transformers' registries are out of reach")
                self._snapshot = Snapshot(self._pass, registries or [])
                self._steady_length = steady_length(self.model)
                if len(self._by_state) < _MOST_STATES or self._snapshot.kind in self._by_state:
                    self._graphs = self._by_state.setdefault(self._snapshot.kind, {})
                else:
                    self._graphs = {None: "the model keeps changing"}
            snapshot, graphs = self._snapshot, list(self._graphs.values())
        for reason in (snapshot.objection, *graphs):
            require(not isinstance(reason, str), str(reason))
        return snapshot

    def require_steady(self, tokens: int) -> None:
        """Of the model as `require_traceable` last saw it."""
        most = self._steady_length
        require(most is None or tokens <= most, f"its rotary positions change past {most} tokens")

    def open(self, format: str, source: SourceShape | None = None) -> tuple[Decoder, TracedPass]:
        snapshot, key = self.require_traceable(), (format, source, torch.get_default_dtype())
        graphs = self._graphs
        if key not in graphs:
            with compile_lock, interrupts.held():
                if key not in graphs:  # or another thread has traced it meanwhile
                    try:
                        graphs[key] = self._traced(snapshot, format, source)
                    except Exception as error:  # whatever it is, transformers can still run it
                        graphs[key] = reason_of(error)
        if isinstance(graph := graphs[key], str):
            raise DeclinedError(graph)
        return graph.decoder(snapshot.weights), graph

    def forget_choices(self) -> None:
        """Drafts start again from nothing but the prompt, as in a new process."""
        for graph in self._graphs.values():
            if isinstance(graph, TracedPass):
                graph.architecture.experience.choices.clear()

    def _traced(self, snapshot: Snapshot, format: str, source: SourceShape | None) -> TracedPass:
        model, config = self.model, self.model.config.get_text_config(decoder=True)
        kind, is_ragged = compat.attention_implementation(config), takes_positions(model)
        is_known = kind == "sdpa" or (kind == "eager" and model.is_backend_compatible())
        require(is_known, f"its attention is {kind!r}, and not torch's or transformers' usual one")
        windows = windows_of(new_cache(model))

        # No two sizes are equal, or they would be taken to stay so.
        example = _example(1 if is_ragged else 3, tokens=5, wanted=4, runs=7, past=13)
        inputs = Inputs.of((example, format, windows, source), {})
        assert inputs is not None
        varying = {n for n, size in enumerate(inputs.sizes) if size != len(RUN_FIELDS)}
        traced = Traced(snapshot, inputs, varying)
        context = next((n for name in _CONTEXTS if (n := getattr(config, name, None))), None)
        sized = partial(_example, 1 if is_ragged else 2)
        for extreme in (sized(1, 1, 1, SPARE), sized(PASS_TOKENS, 64, 64, 1 << 20)):
            require(traced.open_sizes(extreme) is not None, "its code depends on the length")

        _, layouts, *findings = traced.output(inputs, [None])
        layout, source_layout = (_layout(listed, format) for listed in layouts)
        graph = TracedPass(
            traced, Architecture(layout, source_layout, is_ragged, context), *findings
        )
        graph.architecture.is_exact = _is_exact(graph, snapshot.weights)
        return graph


def _is_exact(graph: TracedPass, weights: list[Tensor]) -> bool:
    """Finding out takes four passes, so a good verdict is saved with the graph.

    Not so if PyTorch runs a part of it, whose rounding may differ in the next process.
    """
    key = graph.traced.key and f"{graph.traced.key}-exact"
    if key and store.read(key) is not None:
        return True
    drift = _drift(graph.decoder(weights))
    require(drift < _LARGEST_DRIFT, "a token's logits depend on the others in its pass")
    if key and drift == 0 and cast(Plan, graph.traced.plan()).is_native:
        store.write(key, "")
    return drift == 0


def _drift(decoder: Decoder) -> float:
    """How far the logits of two short texts differ, read together and read a token at a time."""
    source, texts = None, ([3, 1, 4], [2, 7, 1])
    if layers := decoder.architecture.source_layout.layers:
        source = KVCache(decoder.architecture.source_layout)
        source.extend(2)
        for index, layer in layers.items():
            depths = layer.layout.depth, layer.layout.value_depth
            source.write(index, *(torch.ones(layer.heads, 2, depth) for depth in depths))
    together = decoder.run([Feed(decoder.sequence([], source), text, 3) for text in texts])[1]
    sequence = decoder.sequence([], source)
    alone = np.concatenate([decoder.run([Feed(sequence, [token], 1)])[0] for token in texts[1]])
    together, alone = (np.nan_to_num(x, nan=np.nan, neginf=0) for x in (together, alone))
    return float(np.abs(together - alone).max() / (np.abs(alone).max() + 1e-30))
