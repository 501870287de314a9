"""Beam search, with the results of transformers' own.

Each step extends every beam by every token, and keeps a few more of the best *continuations* than
there are beams, since some may end the text. Those that do are set aside as *hypotheses*, and the
best of the others go on. A beam that is continued twice forks, and the two share its cache.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch

from bitlathe.generation.sampling import Policy
from bitlathe.generation.scores import applied, at_least_the_highest
from bitlathe.generation.sequence import Array, Sequence, distinct

_NEVER = np.float32(-1e9)  # a score that loses to any real one, but can still be added to


@dataclass(frozen=True)
class BeamSettings:
    beams: int
    continuations: int  # that are looked at in each step, for each sample
    max_length: int
    length_penalty: float = 1.0
    # True: stop once there is a hypothesis for each beam. False: once no beam is likely to beat
    # them. "never": once none can.
    early_stopping: bool | Literal["never"] = False


class Hypothesis(NamedTuple):
    score: float  # its log-probability, over its length to the power of the penalty
    ids: Array
    parents: Array  # for each new token, the row that it continued


class BeamSearch:
    """A job whose rows are the beams of one sample, then those of the next."""

    def __init__(
        self, sequences: list[Sequence], ids: Array, policy: Policy, settings: BeamSettings
    ) -> None:
        self.sequences, self.policy, self.settings = sequences, policy, settings
        self.is_done = False
        self._ids, self._parents = ids, np.empty((len(ids), 0), np.int32)
        samples = len(ids) // settings.beams
        self._hypotheses: list[list[Hypothesis]] = [[] for _ in range(samples)]  # best first
        self._prompts = ids[:: settings.beams]
        self._is_open = np.ones(samples, bool)
        # The beams start out alike, so only the first may be continued.
        self._totals = np.full((samples, settings.beams), _NEVER)
        self._totals[:, 0] = 0

    @property
    def origins(self) -> Array:
        """For each beam, the row whose prompt it continues."""
        return self._parents[:, 0].astype(np.int64)

    def best(self, count: int) -> list[Hypothesis]:
        """So many for each sample. Where rules allow fewer texts, its bare prompt fills the gap."""
        found: list[Hypothesis] = []
        for own, prompt in zip(self._hypotheses, self._prompts, strict=True):
            filler = Hypothesis(float(_NEVER), prompt, np.empty(0, np.int32))
            found += own[:count] + [filler] * (count - len(own))
        return found

    def advance(self) -> None:
        totals, parents, tokens = self._continuations()
        ids = np.concatenate([self._ids[parents], tokens[..., None]], axis=2)
        paths = np.concatenate([self._parents[parents], parents[..., None]], axis=2, dtype=np.int32)
        stopped = self.policy.stops(ids.reshape(-1, ids.shape[2])).reshape(totals.shape)
        for sample in np.flatnonzero(self._is_open).tolist():
            self._set_aside(sample, totals[sample], ids[sample], paths[sample], stopped[sample])

        totals = np.where(stopped, totals + _NEVER, totals)
        ranks = np.argsort(-totals, axis=1, kind="stable")[:, : self.settings.beams]
        going_on = np.arange(len(ranks))[:, None], ranks
        self._totals = totals[going_on]
        self._ids, self._parents = (np.concatenate(x[going_on]) for x in (ids, paths))
        self._is_open &= list(map(self._may_improve, self._hypotheses, self._totals[:, 0]))
        self.is_done = bool(stopped.all() or not self._is_open.any())

        self.sequences = distinct(self.sequences[row] for row in self._parents[:, -1])
        if not self.is_done:
            for sequence, token in zip(self.sequences, self._ids[:, -1].tolist(), strict=True):
                sequence.append(token)

    def _continuations(self) -> tuple[Array, Array, Array]:
        """For each sample, best first: their log-probabilities, rows and tokens."""
        policy, count = self.policy, self.settings.continuations
        samples, beams = self._totals.shape
        logits = torch.from_numpy(np.stack([sequence.logits for sequence in self.sequences]))
        scores = applied(policy.rules, self._ids, logits.log_softmax(-1))
        if policy.logits is not None:
            policy.logits += (logits,)
        if policy.scores is not None:
            policy.scores += (scores.tensor().clone(),)
        totals = scores.tensor().float().numpy() + self._totals.reshape(-1, 1)
        totals = totals.reshape(samples, -1)
        if policy.samples:
            chances = torch.from_numpy(totals).softmax(-1)
            pools = list(torch.multinomial(chances, count, generator=policy.generator).numpy())
        else:
            pools = [at_least_the_highest(row, count) for row in totals]
        ranked = zip(totals, pools, strict=True)
        places = np.stack([at[np.argsort(-row[at], kind="stable")[:count]] for row, at in ranked])
        beam, tokens = np.divmod(places, scores.vocabulary)
        rows = beam + beams * np.arange(samples)[:, None]
        return np.take_along_axis(totals, places, axis=1), rows, tokens

    def _set_aside(
        self, sample: int, totals: Array, ids: Array, paths: Array, stopped: Array
    ) -> None:
        beams, hypotheses = self.settings.beams, self._hypotheses[sample]
        divisor = paths.shape[1] ** self.settings.length_penalty
        for rank in np.flatnonzero(stopped[:beams]):
            hypotheses.append(Hypothesis(totals[rank] / divisor, ids[rank], paths[rank]))
        hypotheses.sort(key=lambda each: -each.score)
        del hypotheses[beams:]

    def _may_improve(self, hypotheses: list[Hypothesis], best_total: float) -> bool:
        settings, length = self.settings, self._parents.shape[1]
        is_full = len(hypotheses) == settings.beams
        if is_full and settings.early_stopping is True:
            return False
        if settings.early_stopping == "never" and settings.length_penalty > 0:
            length += settings.max_length - self._ids.shape[1]  # the longest is divided by most
        worst = hypotheses[-1].score if is_full else _NEVER
        return bool(best_total / length**settings.length_penalty > worst)
