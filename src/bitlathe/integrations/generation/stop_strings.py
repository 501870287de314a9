"""`stop_strings`, without transformers' table of the whole vocabulary.

Making that table takes half a second or more for each new set of strings. Here the last few tokens
are decoded, and only after one of the few tokens in which a stop string could end.
"""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor

BROKEN = "\N{REPLACEMENT CHARACTER}"  # what some of the bytes of a character decode to
_CHARACTER_BYTES = 4


class StopStrings:
    """A stopping criterion: a row stops when one of the strings ends within its last token."""

    def __init__(self, tokenizer: Any, strings: Sequence[str]) -> None:
        self._tokenizer, self._strings = tokenizer, strings
        self._endings = {BROKEN, *(string[-1] for string in strings)}
        # A token holds at least a byte. The spare ones come first, where decoding may go astray.
        self._tokens = max(len(string.encode()) for string in strings) + _CHARACTER_BYTES
        self._may_end: dict[int, bool] = {}

    def __call__(self, ids: Tensor, scores: object = None, **_: object) -> Tensor:
        return torch.tensor(
            [*map(self._stops, ids[:, -self._tokens :].tolist())], device=ids.device
        )

    def _stops(self, tail: list[int]) -> bool:
        if (token := tail[-1]) not in self._may_end:  # alone, it might lose its leading space
            self._may_end[token] = not self._endings.isdisjoint(self._decoded([token, token]))
        if not self._may_end[token]:
            return False
        # Some tokenizers spoil a whole run of bytes that starts in the middle of a character.
        for start in range(min(_CHARACTER_BYTES, len(tail))):
            if not (text := self._decoded(tail[start:])).startswith(BROKEN):
                break
        # The last token may complete a character, so the text before it may end earlier.
        earlier = (self._decoded(tail[start:-n]) for n in range(1, _CHARACTER_BYTES + 1))
        old = max(len(commonprefix([text, each])) for each in earlier)  # noqa: RUF071
        return any(string in text[max(old + 1 - len(string), 0) :] for string in self._strings)

    def _decoded(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
