"""Guessing the next tokens from the text so far, and deciding how many guesses pay.

A pass over a few rows takes hardly longer than over one, since both wait for the weights. So the
loop appends *drafts* to the last token, and each that turns out right saves a pass.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import accumulate

from bitlathe.generation.sequence import Array

MOST_ROWS = 16  # in a pass with drafts
_LEAST_CHANCE = 0.04  # no row is cheaper than this share of a pass
_MOST_REMEMBERED = 200_000

# Two memories say what follows the last n tokens: the text itself, and the model's own first
# choices in earlier passes, even after drafts that proved wrong. For each n, longest first, this
# is how often such a guess is right, until a sequence's own record says otherwise.
_IN_TEXT = {8: 0.9, 4: 0.65, 3: 0.45, 2: 0.3, 1: 0.08}
_BY_MODEL = {3: 0.45, 2: 0.3, 1: 0.12}
_LONGEST = max(_IN_TEXT)
_PRIOR_WEIGHT, _FADING = 6.0, 0.97

Evidence = tuple[int, int]  # the n of each memory that gave a guess, or 0


class Costs:
    """How long a pass takes with each number of rows, as measured on this machine.

    Times are kept as logarithms: a level, which follows the load and the context's length, and
    what each number of rows adds to it.
    """

    def __init__(self) -> None:
        self._level: float | None = None
        self._usual = [math.log(1 + 0.07 * max(rows - 1, 0)) for rows in range(MOST_ROWS + 1)]
        self._added, self._tries = self._usual.copy(), [0] * len(self._usual)

    def note(self, rows: int, seconds: float) -> None:
        if rows > MOST_ROWS:
            return
        measured = math.log(seconds) - self._added[rows]
        level = measured if self._level is None else self._level
        surprise = min(max(measured - level, -0.3), 0.3)  # the thread may have been interrupted
        # The first few times, the number of rows takes the blame, and so do larger untried ones.
        self._tries[rows] += 1
        blame = max(1 / (self._tries[rows] + 0.5), 0.05)
        self._level = level + 0.3 * (1 - blame) * surprise
        for count in range(rows, len(self._added)):
            if count == rows or not self._tries[count]:
                self._added[count] += blame * surprise
        # A number that once seemed dear is never tried again, unless that is slowly forgotten.
        self._added = [x + 0.001 * (y - x) for x, y in zip(self._added, self._usual, strict=True)]

    def best_count(self, rows: int, chances: list[float]) -> int:
        """How many of these drafts to add to that many rows."""
        tokens = accumulate(chances, initial=float(rows))
        rates = [math.log(n) - cost for n, cost in zip(tokens, self._added[rows:], strict=False)]
        return rates.index(max(rates)) if rates else 0


@dataclass
class Experience:
    """What a model's calls leave for later ones. It changes their speed, and never an answer."""

    costs: Costs = field(default_factory=Costs)
    choices: dict[tuple[int, ...], int] = field(default_factory=dict)


class Lookup:
    """Drafts for one sequence that need no second model."""

    def __init__(self, experience: Experience) -> None:
        self._choices = experience.choices
        self._followers: dict[tuple[int, ...], int] = {}
        self._indexed = 0  # tokens of the text
        self._pending: dict[int, dict[int, Evidence]] = {}  # the guesses for each next position
        # Hits and tries. Guesses are scored whether or not they were drafted, so a kind that has
        # fallen out of use comes back once it would be right again.
        self._records: dict[Evidence, list[float]] = defaultdict(lambda: [0.0, 0.0])

    def propose(self, tokens: list[int], most: int) -> list[tuple[int, float]]:
        self._index(tokens)
        tail, chance = tuple(tokens[-_LONGEST:]), 1.0
        proposals: list[tuple[int, float]] = []
        while len(proposals) < most and (guesses := self._guesses(tail)):
            self._pending[len(tokens) + len(proposals)] = guesses
            rate, token = max((self._rate(why), token) for token, why in guesses.items())
            if (chance := chance * rate) < _LEAST_CHANCE:
                break
            proposals.append((token, chance))
            tail = (*tail, token)[-_LONGEST:]
        return proposals

    def learn(self, tokens: list[int], drafts: list[int], logits: Array) -> None:
        if len(self._choices) > _MOST_REMEMBERED:
            self._choices.clear()
        text = (*tokens[-_LONGEST:], *drafts)
        for stop, choice in enumerate(logits.argmax(axis=1).tolist(), len(text) - len(drafts)):
            self._choices.update((text[:stop][-n:], choice) for n in _BY_MODEL)

    def _index(self, tokens: list[int]) -> None:
        """Take in the tokens that are new, and score the guesses that were made for them."""
        for position in range(max(self._indexed, 1), len(tokens)):
            token, tail = tokens[position], tuple(tokens[max(position - _LONGEST, 0) : position])
            for guess, evidence in self._pending.get(position, {}).items():
                record = self._records[evidence]
                record[:] = record[0] * _FADING + (guess == token), record[1] * _FADING + 1
            self._followers.update((tail[-n:], token) for n in _IN_TEXT)
        self._indexed = len(tokens)
        self._pending.clear()

    def _guesses(self, tail: tuple[int, ...]) -> dict[int, Evidence]:
        copied, matched = _longest_match(self._followers, tail, _IN_TEXT)
        chosen, recalled = _longest_match(self._choices, tail, _BY_MODEL)
        if copied == chosen:
            return {} if copied is None else {copied: (matched, recalled)}
        both = (copied, (matched, 0)), (chosen, (0, recalled))
        return {token: evidence for token, evidence in both if token is not None}

    def _rate(self, evidence: Evidence) -> float:
        prior = max(_IN_TEXT.get(evidence[0], 0), _BY_MODEL.get(evidence[1], 0))
        hits, tries = self._records[evidence]
        return (hits + prior * _PRIOR_WEIGHT) / (tries + _PRIOR_WEIGHT)


def _longest_match(
    memory: dict[tuple[int, ...], int], tail: tuple[int, ...], lengths: dict[int, float]
) -> tuple[int | None, int]:
    for n in lengths:
        if n <= len(tail) and (token := memory.get(tail[-n:])) is not None:
            return token, n
    return None, 0
