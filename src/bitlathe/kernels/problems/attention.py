"""What the attention kernels are asked, and how they are called.

Queries, keys, values, masks and results are all `[batch, heads, tokens, columns]`, with contiguous
rows. Runs count tokens through the whole batch. Callers have validated everything, and have given
each run's table the pages that it needs.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from bitlathe.formats.names import dtype_name
from bitlathe.formats.pages import HeadLayout, Place, Runs

# A mask is added to the scores, but an entry this low takes its score's place, even a NaN's.
HIDING = -1e9


@dataclass(frozen=True)
class Scoring:
    """How a query's products with the keys become scores, and which keys it sees."""

    scale: float = 1.0
    causal: bool = False  # it sees no later position than its own
    window: int | None = None  # and only this many positions, its own among them
    softcap: float | None = None  # scores become `softcap * tanh(score / softcap)`


@dataclass(frozen=True)
class AttentionProblem:
    layout: HeadLayout
    dtype: torch.dtype  # of queries, keys, values, sinks and results
    group: int = 1  # query heads that share a key head
    scoring: Scoring = Scoring()
    mask_dtype: torch.dtype | None = None  # a mask is added to the scores
    has_sinks: bool = False  # for each head, the score of one more key whose value is zero
    device: str = "cpu"

    def __str__(self) -> str:
        heads = f"heads of {self.layout.depth} in {dtype_name(self.dtype)}"
        window = f", window of {self.scoring.window}" if self.scoring.window else ""
        return f"{heads}, keys and values in {self.layout.format.name}{window}"


class Extras(NamedTuple):
    mask: Tensor | None = None  # a column for each position
    sinks: Tensor | None = None  # dense


class AttentionKernel(Protocol):
    def store(self, key: Tensor, value: Tensor, runs: Runs, place: Place) -> None:
        """Write each token's key and value to its position."""

    def attend(self, query: Tensor, runs: Runs, place: Place, extras: Extras, out: Tensor) -> None:
        """Each token's query, against what its sequence has stored."""
