"""One pass of the model: tokens of many sequences in, a few rows of logits out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bitlathe.formats.pages import RUN_FIELDS, Run, Runs
from bitlathe.generation.cache import CacheLayout, KVCache
from bitlathe.generation.drafts import Experience
from bitlathe.generation.sequence import Array, Sequence

SPARE = 2  # tracers take a size of 0 or 1 for a constant, so a length is passed with this added
_NO_RUNS = torch.zeros(1, len(RUN_FIELDS), dtype=torch.int64, device="cpu")


class PassInputs(NamedTuple):
    """What a traced model is called with. It returns float32 logits for the `wanted` tokens."""

    tokens: Tensor  # [1, all tokens] if the model is ragged, and otherwise [sequences, tokens]
    positions: Tensor  # of each token in its sequence
    wanted: Tensor  # numbers of tokens, counted through the whole pass
    runs: Tensor
    source_runs: Tensor  # for attention to an encoder's output
    # A model that is not ragged counts positions itself. Only the lengths of these two matter:
    past: Tensor  # the positions before these tokens
    source: Tensor  # those of the longest source


class Feed(NamedTuple):
    """The next tokens of one sequence, and how many of the last ones need logits."""

    sequence: Sequence
    tokens: list[int]
    wanted: int


class ContextError(IndexError, ValueError):
    """The text is longer than the model can read."""


@dataclass
class Architecture:
    """What is known of a traced model. All of its decoders share this."""

    layout: CacheLayout
    source_layout: CacheLayout
    # It takes each token's position, so that sequences of any lengths can share a pass.
    is_ragged: bool
    context: int | None  # the positions that it was made for
    # A token's logits are the same bits in any pass. Otherwise drafts could change an answer.
    is_exact: bool = True
    experience: Experience = field(default_factory=Experience)


@dataclass(frozen=True)
class Decoder:
    """It serves one thread."""

    architecture: Architecture
    forward: Callable[..., Tensor]

    def sequence(self, tokens: list[int], source: KVCache | None = None) -> Sequence:
        return Sequence(tokens, KVCache(self.architecture.layout), source)

    def run(self, feeds: list[Feed]) -> list[Array]:
        """Append the tokens to their sequences' caches. Returns each feed's wanted logits."""
        inputs = self._inputs(feeds)
        try:
            logits = self.forward(*inputs).numpy()
        except IndexError as error:
            length, context = int(inputs.positions.max()) + 1, self.architecture.context
            if context is not None and length > context:
                raise ContextError(
                    f"the text has reached {length} tokens, and the model's context holds {context}"
                ) from error
            raise
        stops = np.cumsum([feed.wanted for feed in feeds]).tolist()
        return [logits[stop - feed.wanted : stop] for feed, stop in zip(feeds, stops, strict=True)]

    def _inputs(self, feeds: list[Feed]) -> PassInputs:
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        runs: list[Run] = []
        sources: list[Run] = []
        for sequence, own, count in feeds:
            first, source = len(tokens), sequence.source
            runs.append(sequence.cache.extend(len(own))._replace(first=first))
            tokens += own
            positions += range(runs[-1].position, runs[-1].keys)
            wanted += range(len(tokens) - count, len(tokens))
            if source is not None:
                if sources and sources[-1].table is source.table:  # beams read their source once
                    first = sources.pop().first
                sources.append(Run(first, len(tokens) - first, 0, source.length, source.table))
        assert len(sources) > 0 or not self.architecture.source_layout.layers
        rows, past, longest = 1, 0, 0
        if not self.architecture.is_ragged:
            assert len({(run.position, run.tokens) for run in runs}) == 1
            rows, past = len(runs), runs[0].position
            longest = max((run.keys for run in sources), default=0)
        return PassInputs(
            torch.from_numpy(np.array(tokens, np.int64).reshape(rows, -1)),
            torch.from_numpy(np.array(positions, np.int64).reshape(rows, -1)),
            torch.from_numpy(np.array(wanted or [0], np.int64)),
            Runs(runs).packed,
            Runs(sources).packed if sources else _NO_RUNS,
            *(torch.from_numpy(np.empty(n + SPARE, np.uint8)) for n in (past, longest)),
        )
