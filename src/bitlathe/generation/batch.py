"""The token loop."""

from collections.abc import Iterable
from time import perf_counter
from typing import Protocol

from bitlathe.generation.decoder import Decoder, Feed
from bitlathe.generation.drafts import MOST_ROWS
from bitlathe.generation.sequence import Sequence

PASS_TOKENS = 512  # a longer prompt is read in pieces, so that memory does not grow with it


class Job(Protocol):
    """A request: sequences that get their tokens together."""

    sequences: list[Sequence]  # one may stand several times, as a prompt does for its beams
    is_done: bool

    def advance(self) -> None:
        """Choose the next tokens from the sequences' logits."""


class Batch:
    """Between two steps, jobs of any lengths may be added to `jobs` or removed from it."""

    def __init__(
        self, decoder: Decoder, jobs: Iterable[Job] = (), pass_tokens: int = PASS_TOKENS
    ) -> None:
        self.decoder, self.jobs, self.passes = decoder, list(jobs), 0
        self._pass_tokens = pass_tokens

    def run(self) -> None:
        while self.jobs:
            self.step()

    def step(self) -> None:
        """One pass of the model, and all the tokens that it yields. Finished jobs leave."""
        if waiting := dict.fromkeys(x for job in self.jobs for x in job.sequences if x.unread):
            self.read(waiting)
        for job in self.jobs:
            while not (job.is_done or any(sequence.unread for sequence in job.sequences)):
                job.advance()
        self.jobs = [job for job in self.jobs if not job.is_done]

    def read(self, waiting: Iterable[Sequence]) -> None:
        """One pass over as many unread tokens as fit."""
        counts, costs = self._shares(list(waiting)), self.decoder.architecture.experience.costs
        is_decoding = sum(counts.values()) == len(counts)
        drafts = self._drafts(list(counts)) if is_decoding else {}
        feeds = []
        for sequence, count in counts.items():
            own, start = drafts.get(sequence, []), sequence.cache.length
            wanted = 1 + len(own) if count == sequence.unread else 0
            feeds.append(Feed(sequence, sequence.tokens[start : start + count] + own, wanted))
        started = perf_counter()
        results = self.decoder.run(feeds)
        if is_decoding:
            costs.note(sum(feed.wanted for feed in feeds), perf_counter() - started)
        for feed, logits in zip(feeds, results, strict=True):
            if feed.wanted:
                feed.sequence.receive(drafts.get(feed.sequence, []), logits)
        self.passes += 1

    def _shares(self, waiting: list[Sequence]) -> dict[Sequence, int]:
        """Every sequence that is writing goes on. Prompts get the rest of the pass in turn."""
        if not self.decoder.architecture.is_ragged:
            share = min(waiting[0].unread, max(self._pass_tokens // len(waiting), 1))
            return dict.fromkeys(waiting, share)
        room, counts = self._pass_tokens, {}
        for sequence in waiting:
            if count := 1 if sequence.unread == 1 else min(sequence.unread, room):
                counts[sequence], room = count, max(room - count, 0)
        return counts

    def _drafts(self, sequences: list[Sequence]) -> dict[Sequence, list[int]]:
        """The likeliest drafts, and as many of them as promise the most tokens in a second."""
        proposals = []
        for sequence in sequences:
            most = min(MOST_ROWS - len(sequences), sequence.limit - len(sequence.tokens))
            if sequence.drafter is not None and most > 0:
                own = sequence.drafter.propose(sequence.tokens, most)
                proposals += [(chance, token, sequence) for token, chance in own]
        proposals.sort(key=lambda proposal: -proposal[0])  # stable, so each keeps its order
        costs = self.decoder.architecture.experience.costs
        count = costs.best_count(len(sequences), [chance for chance, _, _ in proposals])
        drafts: dict[Sequence, list[int]] = {}
        for _, token, sequence in proposals[:count]:
            drafts.setdefault(sequence, []).append(token)
        return drafts
