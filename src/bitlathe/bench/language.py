"""The speed and the predictions of causal language models."""

from collections.abc import Mapping
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from bitlathe.bench.samples import PROMPT_TOKENS, token_ids
from bitlathe.bench.timing import interleave, median_seconds
from bitlathe.integrations.pretrained import Pretrained
from bitlathe.models.tokenizing import WINDOW_TOKENS

_DECODE_PROMPT_TOKENS = 16
_DECODED_TOKENS = 16


def windows(subject: Pretrained, text: str | None, tokens: int) -> list[Tensor]:
    """The first `tokens` tokens of the text, in pieces that the model reads one at a time."""
    ids = token_ids(subject, text, tokens)[0]
    # Models that are trained with a first token predict badly without it.
    opening = int(ids[:1].tolist() == [getattr(subject.tokenizer, "bos_token_id", None)])
    pieces = ids[opening:].split(subject.at_most_context(WINDOW_TOKENS) - opening)
    found = [torch.cat([ids[:opening], piece]) for piece in pieces if opening + len(piece) > 1]
    if not found:
        raise ValueError("the text is too short: a prediction needs at least two tokens")
    return found


def prompt(subject: Pretrained) -> Tensor:
    return token_ids(subject, None, subject.at_most_context(PROMPT_TOKENS))


def prefill_rates(models: Mapping[str, Any], ids: Tensor, seconds: float) -> dict[str, float]:
    """Tokens per second in one forward pass over `ids`."""
    times = median_seconds({name: partial(model, ids) for name, model in models.items()}, seconds)
    return {name: ids.numel() / time for name, time in times.items()}


def decode_rates(models: Mapping[str, Any], ids: Tensor, seconds: float) -> dict[str, float]:
    """Tokens per second inside `generate()`, from its first new token to its last."""
    start = ids[:, : min(_DECODE_PROMPT_TOKENS, ids.shape[1] // 2)]
    tokens = min(_DECODED_TOKENS, ids.shape[1] - start.shape[1])  # `ids` fits the context
    for model in models.values():
        decode_rate(model, start, 2)  # compiles the one-row kernels
    samplers = {name: partial(decode_rate, model, start, tokens) for name, model in models.items()}
    return interleave(samplers, seconds)


class _Clock:
    """A streamer that notes when the prompt, and then each new token, arrives."""

    def __init__(self) -> None:
        self.arrivals: list[float] = []

    def put(self, _: Tensor) -> None:
        self.arrivals.append(perf_counter())

    def end(self) -> None:
        pass


def decode_rate(model: Any, ids: Tensor, tokens: int) -> float:
    return generation_rates(model, ids, tokens)[1]


def generation_rates(model: Any, ids: Tensor, tokens: int, **options: Any) -> tuple[float, float]:
    """Tokens per second of one `generate()`: up to its first new token, and from there on."""
    clock, started = _Clock(), perf_counter()
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        streamer=clock,
        **{"do_sample": False, "num_beams": 1} | options,
    )
    _, first, *later = clock.arrivals
    return ids.numel() / (first - started), len(later) / (later[-1] - first)
