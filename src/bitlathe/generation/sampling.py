"""Greedy search and sampling."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from bitlathe.generation.scores import Rule, Scores, applied
from bitlathe.generation.sequence import Array, Sequence, distinct

# From the `[rows, length]` tokens, and the scores if they are recorded: whether each row is done.
Criterion = Callable[[Array, tuple[Tensor, ...] | None], Array | bool]


@dataclass
class Policy:
    """How tokens are chosen, when that stops, and what is recorded on the way."""

    rules: list[Rule] = field(default_factory=list)
    criteria: list[Criterion] = field(default_factory=list)
    samples: bool = False
    generator: torch.Generator | None = None  # torch's own by default
    pad: int | None = None  # the token of a row that has finished before the others
    # One tensor for each step, unless None: the model's logits, and what the rules made of them.
    logits: tuple[Tensor, ...] | None = None
    scores: tuple[Tensor, ...] | None = None

    def choose(self, scores: Scores) -> Array:
        return scores.drawn(self.generator) if self.samples else scores.best()

    def stops(self, ids: Array) -> Array:
        stopped = np.zeros(len(ids), bool)
        for criterion in self.criteria:
            stopped |= criterion(ids, self.scores)
        return stopped


@dataclass(eq=False)
class Sampling:
    """A job with a sequence for each row of `ids`, which unlike the sequences may be padded."""

    sequences: list[Sequence]
    ids: Array
    policy: Policy
    on_tokens: Callable[[Array], None] | None = None
    # Finished rows go on being read, for whoever looks at their logits or their cache.
    reads_padding: bool = False
    is_done: bool = False

    def __post_init__(self) -> None:
        self._finished = np.zeros(len(self.ids), bool)

    def advance(self) -> None:
        policy = self.policy
        rows = [sequence.logits for sequence in self.sequences]
        is_copied = len(rows) > 1 or policy.logits is not None or policy.scores is not None
        logits = torch.from_numpy(np.stack(rows) if is_copied else rows[0][None])
        scores = applied(policy.rules, self.ids, logits)
        tokens = policy.choose(scores)
        if policy.logits is not None:
            policy.logits += (logits,)
        if policy.scores is not None:
            policy.scores += (scores.tensor(),)
        if policy.pad is not None:
            tokens[self._finished] = policy.pad
        self.ids = np.concatenate([self.ids, tokens[:, None]], axis=1)
        self._finished |= policy.stops(self.ids)
        self.is_done = bool(self._finished.all())
        self.sequences = distinct(self.sequences)
        may_leave = policy.pad is not None and not self.reads_padding
        chosen = zip(self.sequences, tokens.tolist(), self._finished, strict=True)
        for sequence, token, is_finished in chosen:
            if self.is_done or (is_finished and may_leave):
                sequence.drop_drafts()  # it keeps its last logits, so it holds up no other row
            else:
                sequence.append(token)
        if self.on_tokens is not None:
            self.on_tokens(tokens)
