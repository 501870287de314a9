"""One request's text as it grows, and where it stops."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from bitlathe.integrations.generation.stop_strings import BROKEN
from bitlathe.serving.settings import Settings

_CONTEXT_TOKENS = 4  # a token's text can depend on those before it, as its leading space does
_MOST_HELD_TOKENS = 8  # no character takes more, so by then the bytes are simply invalid


class Detokenizer:
    """Text from one token at a time, in whole characters."""

    def __init__(self, tokenizer: Any, before: Sequence[int]) -> None:
        self._tokenizer, self._tokens = tokenizer, list(before[-_CONTEXT_TOKENS:])
        self._told = len(self._tokens)

    def add(self, token: int) -> str:
        self._tokens.append(token)
        may_grow = len(self._tokens) - self._told < _MOST_HELD_TOKENS
        whole = self._decoded(self._tokens)
        return "" if may_grow and whole.endswith(BROKEN) else self._tell(whole)

    def rest(self) -> str:
        return self._tell(self._decoded(self._tokens))

    def _tell(self, whole: str) -> str:
        text = whole[len(self._decoded(self._tokens[: self._told])) :]
        if text:  # the context must hold some text, which special tokens do not
            del self._tokens[: self._told]
        self._told = len(self._tokens)
        return text

    def _decoded(self, tokens: list[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(tokens, **options))


@dataclass(eq=False)
class Answer:
    """The writer calls `on_text` with each new piece of text, and `on_end` once."""

    prompt: list[int]
    most_tokens: int
    settings: Settings
    stop: Sequence[str] = ()
    continues_prompt: bool = False  # its text follows the prompt's, and is no new message
    on_text: Callable[[str], None] | None = None
    on_end: Callable[[], None] | None = None
    is_cancelled: bool = False  # any thread may set this

    tokens: list[int] = field(default_factory=list)
    text: str = ""
    cached_tokens: int = 0  # of the prompt, that did not have to be read
    finish: Literal["stop", "length"] | None = None
    error: Exception | None = None

    def begin(self, tokenizer: Any, ends: Collection[int]) -> None:
        self._detokenizer = Detokenizer(tokenizer, self.prompt if self.continues_prompt else ())
        self._ends, self._held = ends, ""

    def add(self, token: int) -> bool:
        """Whether that was the last."""
        self.tokens.append(token)
        if token in self._ends:
            self.finish = "stop"
        else:
            self._held += self._detokenizer.add(token)
            self.finish = "length" if len(self.tokens) >= self.most_tokens else None
        if self.finish:
            self._held += self._detokenizer.rest()
        self._release()
        return self.finish is not None or self.is_cancelled

    def end(self, error: Exception | None = None) -> None:
        self.error = error
        if self.on_end is not None:
            self.on_end()

    def _release(self) -> None:
        """Pass on the text that can no longer turn out to be part of a stop string."""
        held = self._held
        if found := [held.index(string) for string in self.stop if string in held]:
            self.finish, length = "stop", min(found)
        elif self.finish:
            length = len(held)
        else:
            starts = (n for n in range(len(held)) if any(x.startswith(held[n:]) for x in self.stop))
            length = next(starts, len(held))
        self.text, self._held = self.text + held[:length], held[length:]
        if length and self.on_text is not None:
            self.on_text(held[:length])
