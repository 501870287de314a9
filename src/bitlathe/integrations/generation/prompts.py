"""The inputs of `generate()` as sequences, and their caches as transformers' own again.

transformers' rows are padded to one length, and so is its cache. A sequence holds no padding.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from bitlathe.generation.cache import KVCache
from bitlathe.generation.decoder import Decoder
from bitlathe.generation.sequence import Sequence
from bitlathe.integrations.generation import RightPaddingError, require
from bitlathe.integrations.generation.decoders import SourceShape, new_cache


class Sources:
    """The keys and values that an encoder-decoder makes of its encoder's output.

    They come from one eager step of the model, for which no architecture needs code of its own.
    """

    def __init__(self, model: Any, ids: Tensor, keywords: dict[str, Any], repeats: int) -> None:
        states, mask = keywords["encoder_outputs"][0], keywords.get("attention_mask")
        require(len(states) == len(ids), "its encoder's output has another batch")
        self._mask, self._repeats = None if mask is None else mask[::repeats], repeats
        cache = transformers.EncoderDecoderCache(new_cache(model), new_cache(model))
        type(model).forward(
            model,
            decoder_input_ids=ids[::repeats, :1],
            encoder_outputs=BaseModelOutput(last_hidden_state=states[::repeats]),
            cache=cache,
            use_cache=True,
        )
        self._layers = [x for x in cache.cross_attention_cache.layers if x.keys is not None]
        require(self._layers, "it does not cache what it reads of its encoder")
        shapes = ((*x.keys.shape[1::2], x.values.shape[3]) for x in self._layers)
        self.shape = SourceShape(states.shape[-1], states.dtype, tuple(shapes))

    def caches(self, decoder: Decoder, hides_padding: bool) -> list[KVCache]:
        """One for each row."""
        samples, _, length, _ = self._layers[0].keys.shape
        lengths, caches = [length] * samples, []
        if hides_padding and self._mask is not None:
            is_real = self._mask.bool()
            require(is_real.shape == (samples, length), "its encoder shortens the input")
            lengths = is_real.sum(1).tolist()
            is_prefix = is_real == (torch.arange(length) < is_real.sum(1, keepdim=True))
            require(is_prefix.all() and min(lengths), "its encoder's input is padded on the left")
        for sample, length in enumerate(lengths):
            cache = KVCache(decoder.architecture.source_layout)
            cache.extend(length)
            for index in cache.layout.layers:
                layer = self._layers[index]
                cache.write(index, layer.keys[sample, :, :length], layer.values[sample, :, :length])
            caches += [cache] * self._repeats
        return caches

    def export(self, cache: Any) -> None:
        for index, layer in enumerate(self._layers):
            rows = (x.repeat_interleave(self._repeats, 0) for x in (layer.keys, layer.values))
            cache.cross_attention_cache.update(*rows, index)
            cache.is_updated[index] = True


@dataclass(frozen=True)
class Prompts:
    ids: Tensor  # [rows, columns], as wide as the cached and the new tokens together
    is_real: Tensor  # of that shape: which are no padding
    past: int  # columns that `cache` holds
    cache: Any

    @classmethod
    def of(
        cls, ids: Tensor, mask: Tensor | None, positions: Tensor | None, cache: Any
    ) -> "Prompts":
        """`ids` may leave out the cached tokens, which the mask or the positions then count."""
        past, counted = cache.get_seq_length(), positions if mask is None else mask
        require(counted is not None or not past, "it continues a cache, and takes no positions")
        columns = ids.shape[1] if counted is None else counted.shape[-1]
        require(past < columns and ids.shape[1] in (columns, columns - past), "no token is new")
        is_real = torch.ones(len(ids), columns, dtype=torch.bool) if mask is None else mask.bool()
        require(is_real.shape == (len(ids), columns), "its mask has another shape")
        if not is_real[:, -1].all():
            raise RightPaddingError("its prompts are padded on the right")
        if positions is not None:
            require(positions.dim() == 2, "its positions have several axes")
            require(((positions == is_real.cumsum(1) - 1) | ~is_real).all(), "it skips positions")
        return cls(torch.nn.functional.pad(ids, (columns - ids.shape[1], 0)), is_real, past, cache)

    def sequences(self, decoder: Decoder, sources: list[KVCache] | None) -> list[Sequence]:
        """One for each row. Rows that are alike, as beams are at first, get the same one."""
        layout, is_real = decoder.architecture.layout, self.is_real
        require(decoder.architecture.is_ragged or is_real.all(), "it is padded, with no positions")
        has_holes = (is_real[:, :-1] & ~is_real[:, 1:]).any()
        require(not (has_holes and any(layout.page_bytes)), "padding lies inside a sliding window")
        made: dict[Any, Sequence] = {}
        sequences = []
        for row, (ids, real) in enumerate(zip(self.ids, is_real, strict=True)):
            tokens, source = ids[real].tolist(), sources[row] if sources else None
            key = row if self.past else (tuple(tokens), source)
            if key not in made:
                made[key] = decoder.sequence(tokens, source)
            sequences.append(made[key])
        layout.require_room(int(is_real.sum()) // len(is_real), len(made))
        for row, sequence in enumerate(sequences if self.past else ()):
            self._restore(row, sequence.cache)
        return sequences

    def already_read(self, logits: Tensor, decoder: Decoder) -> tuple["Prompts", list[Sequence]]:
        """For prompts that the model itself has read into `cache`, and these logits it gave."""
        read = replace(self, past=self.ids.shape[1])
        sequences = read.sequences(decoder, None)
        for sequence, last in zip(sequences, logits[:, -1:].float().numpy(), strict=True):
            sequence.receive([], last)
        return read, sequences

    def export(self, sequences: list[Sequence], dtype: torch.dtype, origins: Tensor | None) -> None:
        """Append what the sequences have read to `cache`. Beams come from the rows `origins`."""
        if origins is not None and self.past:
            self.cache.reorder_cache(origins)
        known = self.is_real[:, : self.past].sum(1).tolist()
        written = sequences[0].cache.length - int(self.is_real[0].sum())
        is_real = torch.nn.functional.pad(self.is_real[:, self.past :], (0, written), value=True)
        for index, layer in sorted(sequences[0].cache.layout.layers.items()):
            depths = layer.layout.depth, layer.layout.value_depth
            shape = len(sequences), layer.heads, is_real.shape[1]
            keys, values = (torch.zeros(*shape, depth, dtype=dtype) for depth in depths)
            for row, sequence in enumerate(sequences):
                length = sequence.cache.length
                first = max(known[row], length + 1 - layer.window if layer.window else 0)
                if first < length:
                    columns = is_real[row].nonzero()[first - length :, 0]
                    own = sequence.cache.read(index, first)
                    keys[row, :, columns], values[row, :, columns] = (x.to(dtype) for x in own)
            self.cache.update(keys, values, index)

    def _restore(self, row: int, cache: KVCache) -> None:
        is_real = self.is_real[row, : self.past]
        if not is_real.any():
            return
        cache.extend(int(is_real.sum()))
        for index, own in cache.layout.layers.items():
            require(index < len(self.cache.layers), "its cache lacks some layers")
            layer = self.cache.layers[index]
            columns = min(self.past, own.window - 1) if own.window else self.past
            is_whole = layer.keys is not None and layer.keys.shape[2] >= columns
            require(is_whole and len(layer.keys) == len(self.ids), "its cache has another shape")
            kept = is_real[self.past - layer.keys.shape[2] :]
            if kept.any():
                cache.write(index, layer.keys[row][:, kept], layer.values[row][:, kept])
