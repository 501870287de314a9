"""One text that is being written."""

from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from bitlathe.generation.cache import KVCache

Array = np.ndarray[Any, Any]


class Drafter(Protocol):
    def propose(self, tokens: list[int], most: int) -> list[tuple[int, float]]:
        """Tokens that may follow, each with the chance that it and all before it are right."""

    def learn(self, tokens: list[int], drafts: list[int], logits: Array) -> None:
        """The model's logits after `tokens`, and after each draft."""


class Sequence:
    """Its cache holds the tokens that the model has read, and after them any drafts."""

    def __init__(self, tokens: list[int], cache: KVCache, source: KVCache | None = None) -> None:
        self.tokens, self.cache = tokens, cache
        self.source = source  # the keys and values of an encoder's output
        self.drafter: Drafter | None = None
        self.limit = 0  # no draft may lie at this position or beyond
        self._drafts: list[int] = []
        self._logits: list[Array] = []  # after the last token, and after each draft

    @property
    def unread(self) -> int:
        return max(len(self.tokens) - self.cache.length, 0)

    @property
    def logits(self) -> Array:
        """For the next token. There are none while some tokens are unread."""
        return self._logits[0]

    def receive(self, drafts: list[int], logits: Array) -> None:
        self._drafts, self._logits = drafts, list(logits)
        if self.drafter is not None:
            self.drafter.learn(self.tokens, drafts, logits)

    def append(self, token: int) -> None:
        """If it is the token that was drafted, the next logits are there already."""
        if self._drafts[:1] == [token]:
            del self._drafts[0], self._logits[0]
        else:
            self.drop_drafts()
            self._logits = []
        self.tokens.append(token)

    def drop_drafts(self) -> None:
        if self._drafts:
            self.cache.crop(len(self.tokens))
            self._drafts, self._logits = [], self._logits[:1]

    def fork(self) -> "Sequence":
        twin = Sequence(self.tokens.copy(), self.cache.fork(len(self.tokens)), self.source)
        twin._logits = self._logits[:1]
        return twin


def distinct(sequences: Iterable[Sequence]) -> list[Sequence]:
    """The same, but with a fork in place of each repeat, so that all can go their own ways."""
    seen: set[Sequence] = set()
    result = []
    for sequence in sequences:
        result.append(sequence.fork() if sequence in seen else sequence)
        seen.add(sequence)
    return result
