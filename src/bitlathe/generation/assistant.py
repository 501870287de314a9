"""Drafts from a smaller model with the same vocabulary."""

from bitlathe.generation.batch import Batch
from bitlathe.generation.decoder import Decoder
from bitlathe.generation.sequence import Array

_LEAST_CHANCE = 0.35  # each draft costs a pass of the assistant
_RETRY_AFTER = 12  # passes, once its drafts have stopped paying


class Assistant:
    """It follows one sequence with a sequence of its own."""

    def __init__(self, decoder: Decoder) -> None:
        self._batch, self._own = Batch(decoder), decoder.sequence([])
        self._agreed = 0  # tokens that both sequences are known to share
        self._rate, self._idle = 0.7, 0

    def propose(self, tokens: list[int], most: int) -> list[tuple[int, float]]:
        self._idle += 1
        context = self._batch.decoder.architecture.context
        most = min(most, context - len(tokens)) if context else most
        if most < 1 or (self._rate < _LEAST_CHANCE and self._idle < _RETRY_AFTER):
            return []
        self._follow(tokens)
        own, chance, self._idle = self._own, self._rate, 0
        proposals: list[tuple[int, float]] = []
        while len(proposals) < most and (chance >= _LEAST_CHANCE or not proposals):
            while own.unread:
                self._batch.read([own])
            own.append(int(own.logits.argmax()))
            proposals.append((own.tokens[-1], chance))
            chance *= self._rate
        return proposals

    def learn(self, tokens: list[int], drafts: list[int], logits: Array) -> None:
        """It scores its drafts when it next sees the text."""

    def _follow(self, tokens: list[int]) -> None:
        own = self._own
        for draft, token in zip(own.tokens[self._agreed :], tokens[self._agreed :], strict=False):
            self._rate += 0.15 * ((draft == token) - self._rate)
            if draft != token:
                break
            self._agreed += 1
        kept = min(self._agreed, own.cache.length, len(tokens) - 1)
        if own.cache.can_crop(kept):
            own.cache.crop(kept)
        else:  # a sliding window has moved on
            self._own = own = self._batch.decoder.sequence([])
        own.tokens, self._agreed = tokens.copy(), len(tokens)
