"""From logits to a token: the usual rules, on only as many candidates as are still in the running.

Sorting a whole vocabulary takes longer than a small model's pass. After top-k or top-p a few dozen
candidates are left, and they are found without a sort.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bitlathe.generation.sequence import Array

_COLUMNS = 1024


class Candidates(NamedTuple):
    """One row's scores. Tokens that are not listed score minus infinity."""

    values: Array
    tokens: Array | None = None  # None for all, in order

    def only(self, places: Array) -> "Candidates":
        return Candidates(self.values[places], self.tokens_at(places))

    def tokens_at(self, places: Any) -> Any:
        return places if self.tokens is None else self.tokens[places]

    def dense(self, vocabulary: int) -> Array:
        """A copy."""
        if self.tokens is None:
            return self.values.copy()
        values = np.full(vocabulary, -np.inf, np.float32)
        values[self.tokens] = self.values
        return values


class Scores:
    """`[rows, vocabulary]`, as a tensor or as each row's candidates."""

    def __init__(self, source: Tensor | list[Candidates], vocabulary: int) -> None:
        self._source, self.vocabulary = source, vocabulary

    @classmethod
    def of(cls, tensor: Tensor) -> "Scores":
        return cls(tensor, tensor.shape[-1])

    @property
    def is_float32(self) -> bool:
        """A user's function may return another type, which only torch should go on with."""
        return isinstance(self._source, list) or self._source.dtype == torch.float32

    def rows(self) -> list[Candidates]:
        if isinstance(self._source, list):
            return self._source
        return [Candidates(row) for row in self._source.detach().float().numpy()]

    def tensor(self) -> Tensor:
        if isinstance(self._source, list):
            rows = [row.dense(self.vocabulary) for row in self._source]
            self._source = torch.from_numpy(np.stack(rows))
        return self._source

    def changed(self, change: Callable[[Candidates], Candidates]) -> "Scores":
        return Scores(list(map(change, self.rows())), self.vocabulary)

    def best(self) -> Array:
        return np.array([row.tokens_at(row.values.argmax()) for row in self.rows()])

    def drawn(self, generator: torch.Generator | None = None) -> Array:
        """Each token waits for an exponential time over its probability, and the first one wins.

        That is how `torch.multinomial` draws. From torch's own generator we take the same numbers
        as it does, one for every token, so that a seed gives what it gives in an eager model.
        """
        if not self.is_float32:
            return torch.multinomial(self.tensor().softmax(-1), 1).numpy()[:, 0]
        tokens = []
        for row in self.rows():
            count = self.vocabulary if generator is None else len(row.values)
            noise = torch.empty(count, dtype=torch.float64, device="cpu")
            uniform = noise.uniform_(generator=generator).numpy()
            if not math.isfinite(peak := row.values.max()):
                raise RuntimeError(f"no token can be drawn: the highest score is {peak}")
            waits = -np.log1p(-(uniform if count == len(row.values) else uniform[row.tokens]))
            tokens.append(row.tokens_at((np.exp(row.values - peak) / waits).argmax()))
        return np.array(tokens)


# Takes the `[rows, length]` tokens so far. Those here never write into the scores that they get.
Rule = Callable[[Array, Scores], Scores]


def applied(rules: Sequence[Rule], ids: Array, logits: Tensor) -> Scores:
    scores = Scores.of(logits)
    for rule in rules:
        scores = rule(ids, scores)
    return scores


def at_least_the_highest(values: Array, count: int) -> Array:
    """The places of the `count` highest values, and of any that tie with the lowest of them."""
    if count >= len(values):
        return np.arange(len(values))
    sample = values
    if count <= _COLUMNS // 4 and len(values) >= 4 * _COLUMNS:
        # So many columns have a value this high, so there are at least so many such values.
        sample = values[: len(values) // _COLUMNS * _COLUMNS].reshape(-1, _COLUMNS).max(axis=0)
    places = np.flatnonzero(~(values < np.partition(sample, -count)[-count]))  # NaN stays
    kept = values[places]
    return places.compress(~(kept < np.partition(kept, -count)[-count]))


@dataclass(frozen=True)
class Ban:
    """These tokens cannot be chosen while the text's length is in that range."""

    tokens: Array
    lengths: range

    def __call__(self, ids: Array, scores: Scores) -> Scores:
        if ids.shape[1] not in self.lengths:
            return scores
        banned = self.tokens[(self.tokens >= 0) & (self.tokens < scores.vocabulary)]

        def ban(row: Candidates) -> Candidates:
            values = row.dense(scores.vocabulary)
            values[banned] = -np.inf
            return Candidates(values)

        return scores.changed(ban)


@dataclass(frozen=True)
class RepetitionPenalty:
    penalty: float
    ignored: Array | int = 0  # tokens at the start of each row, such as its padding

    def __call__(self, ids: Array, scores: Scores) -> Scores:
        rows, starts = [], np.broadcast_to(self.ignored, len(ids))
        for row, own, start in zip(scores.rows(), ids, starts, strict=True):
            values, seen = row.dense(scores.vocabulary), own[start:]
            seen = seen[seen < scores.vocabulary]
            before = values[seen]
            values[seen] = np.where(before < 0, before * self.penalty, before / self.penalty)
            rows.append(Candidates(values))
        return Scores(rows, scores.vocabulary)


@dataclass(frozen=True)
class Bias:
    """OpenAI's adjustments: a fixed one for some tokens, and penalties on those of the answer."""

    added: Mapping[int, float]
    presence: float
    frequency: float
    prompt_length: int

    def __call__(self, ids: Array, scores: Scores) -> Scores:
        rows = [row.dense(scores.vocabulary) for row in scores.rows()]
        for values, own in zip(rows, ids, strict=True):
            if self.presence or self.frequency:
                tokens, counts = np.unique(own[self.prompt_length :], return_counts=True)
                values[tokens] -= self.presence + self.frequency * counts
            values[list(self.added)] += list(self.added.values())
        return Scores(list(map(Candidates, rows)), scores.vocabulary)


@dataclass(frozen=True)
class Temperature:
    temperature: float

    def __call__(self, ids: Array, scores: Scores) -> Scores:
        return scores.changed(lambda row: Candidates(row.values / self.temperature, row.tokens))


@dataclass(frozen=True)
class TopK:
    count: int

    def __call__(self, ids: Array, scores: Scores) -> Scores:
        return scores.changed(lambda row: row.only(at_least_the_highest(row.values, self.count)))


@dataclass(frozen=True)
class TopP:
    """Drops the least likely tokens for as long as they add up to no more than `1 - share`."""

    share: float

    def __call__(self, ids: Array, scores: Scores) -> Scores:
        return scores.changed(self._nucleus)

    def _nucleus(self, row: Candidates) -> Candidates:
        if not math.isfinite(peak := row.values.max()):
            return row
        weights = np.exp(row.values - peak)
        total = float(weights.sum())
        spare = (1 - self.share) * total
        # Tokens under an even share of the spare weight cannot exceed it, so they need no sorting.
        places = np.flatnonzero(weights >= min(spare / len(weights), 1.0))
        places = places[np.argsort(row.values[places], kind="stable")]
        running = np.cumsum(weights[places], dtype=np.float64)
        below = total - running[-1] if len(places) < len(weights) else 0.0
        dropped = np.searchsorted(running, spare - below, side="right")
        return row.only(np.sort(places[min(dropped, len(places) - 1) :]))


@dataclass(frozen=True)
class MinP:
    """Keeps the tokens that are at least this fraction as likely as the likeliest."""

    fraction: float

    def __call__(self, ids: Array, scores: Scores) -> Scores:
        gap = math.log(self.fraction) if self.fraction else -math.inf
        return scores.changed(
            lambda row: row.only(np.flatnonzero(~(row.values < row.values.max() + gap)))
        )
