"""The caches of recent texts, so that a conversation's next turn reads only what is new."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from bitlathe.generation.cache import KVCache
from bitlathe.generation.sequence import Array, Sequence

_MOST_TEXTS = 64


class _Text(NamedTuple):
    tokens: Array
    cache: KVCache

    @classmethod
    def of(cls, sequence: Sequence) -> "_Text":
        """As much of it as has been read."""
        return cls(np.array(sequence.tokens[: sequence.cache.length]), sequence.cache)

    def common(self, tokens: Array) -> int:
        """How many tokens both start with."""
        length = min(len(tokens), len(self.tokens))
        differences = np.flatnonzero(tokens[:length] != self.tokens[:length])
        return int(differences[0]) if len(differences) else length


class Prefixes:
    """It forgets the oldest texts first, but always keeps the last."""

    def __init__(self, most_bytes: float) -> None:
        self._most_bytes, self._texts = most_bytes, list[_Text]()

    def resume(self, sequence: Sequence, running: Iterable[Sequence] = ()) -> int:
        """Give a new sequence the longest start that is known. Returns the tokens that it skips."""
        tokens = np.array(sequence.tokens[:-1])  # the last must be read, for its logits
        for text in (*self._texts, *map(_Text.of, running)):
            length = text.common(tokens)
            if length > sequence.cache.length and text.cache.can_crop(length):
                sequence.cache = text.cache.fork(length)
        return sequence.cache.length

    def keep(self, sequence: Sequence) -> None:
        """Take over the cache of a sequence that is finished with."""
        sequence.drop_drafts()
        new, layout = _Text.of(sequence), sequence.cache.layout
        texts = [old for old in self._texts if old.common(new.tokens) < len(old.tokens)] + [new]
        sizes = np.cumsum([layout.bytes_for(len(text.tokens)) for text in reversed(texts)])
        self._texts = texts[-np.clip((sizes <= self._most_bytes).sum(), 1, _MOST_TEXTS) :]
