"""Batches for a model that reads text: from documents, or written by the model itself."""

import math
from typing import Any

import torch

from bitlathe.bench import language
from bitlathe.bench.samples import PROMPT_TOKENS, Inputs, sample_inputs
from bitlathe.bench.text import Document
from bitlathe.integrations.pretrained import Pretrained
from bitlathe.models.tokenizing import WINDOW_TOKENS

CALIBRATION_TOKENS = 4096
_WRITTEN_TOKENS = 128  # in each text that the model writes
# Openings that lead to different kinds of text.
_OPENINGS = "The In I When How We A She Why It If For According Once def This".split()  # noqa: SIM905


def text_batches(subject: Pretrained, documents: list[Document], tokens: int) -> list[Inputs]:
    """The first `tokens` tokens of the documents, in pieces of the length that `compare` reads."""
    tokenizer = subject.tokenizer
    if not subject.reads_text:
        raise ValueError(f"a {type(subject.model).__name__} reads no text")
    if tokenizer is None:
        raise ValueError("the model has no tokenizer to read the text with")
    text = "\n\n".join(_as_text(tokenizer, document) for document in documents)
    if subject.is_causal:
        return [{"input_ids": ids[None]} for ids in language.windows(subject, text, tokens)]
    ids = tokenizer(text, add_special_tokens=False, truncation=True, max_length=tokens)["input_ids"]
    step = max(1, subject.at_most_context(PROMPT_TOKENS) - tokenizer.num_special_tokens_to_add())
    pieces = (tokenizer.decode(ids[start : start + step]) for start in range(0, len(ids), step))
    return [_in_dtype(sample_inputs(subject, piece), subject.model.dtype) for piece in pieces]


def written_batches(subject: Pretrained, tokens: int) -> list[Inputs]:
    """Text that the model samples for itself, the same each time."""
    if not subject.is_causal or subject.tokenizer is None:
        raise ValueError("only a causal language model with its tokenizer can write its own text")
    length = subject.at_most_context(min(_WRITTEN_TOKENS, tokens))
    encode = subject.tokenizer.encode
    first = [token for token in encode("")[:1] if token == subject.tokenizer.bos_token_id]
    openings = [[*first, encode(word, add_special_tokens=False)[0]] for word in _OPENINGS]
    starts = torch.tensor([openings[i % len(openings)] for i in range(math.ceil(tokens / length))])
    new = max(1, length - starts.shape[1])
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "num_beams": 1}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        written = [
            subject.model.generate(
                some,
                attention_mask=torch.ones_like(some),
                min_new_tokens=new,
                max_new_tokens=new,
                **sampling,
            )
            for some in starts.split(32)
        ]
    return [{"input_ids": ids} for ids in torch.cat(written).split(WINDOW_TOKENS // length)]


def _as_text(tokenizer: Any, document: Document) -> str:
    if isinstance(document, str):
        return document
    if tokenizer.chat_template:
        return str(tokenizer.apply_chat_template(document, tokenize=False))
    return "\n".join(message["content"] for message in document)


def _in_dtype(inputs: Inputs, dtype: torch.dtype) -> Inputs:
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}
