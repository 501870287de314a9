"""Calibration batches for a model that reads text: from a file, or from the model itself."""

import json
import math
from codecs import BOM_UTF8
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from bitlathe.bench import language
from bitlathe.bench.samples import PROMPT_TOKENS, Inputs, sample_inputs
from bitlathe.bench.text import MOST_CHARACTERS_PER_TOKEN, read_text
from bitlathe.integrations.pretrained import Pretrained

CALIBRATION_TOKENS = 4096
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_TEXT_KEYS = ("text", "content", "prompt")
_LONGEST_LINE = 1 << 26  # characters
_WRITTEN_TOKENS = 128  # in each text that the model writes
# Openings that lead to different kinds of text.
_OPENINGS = "The In I When How We A She Why It If For According Once def This".split()  # noqa: SIM905

Document = str | list[dict[str, Any]]  # text, or the messages of a chat


def read_documents(path: Path, tokens: int) -> list[Document]:
    """Enough of a plain text or JSON Lines file for `tokens` tokens."""
    if path.suffix.lower() not in _JSON_LINES:
        return [read_text(path, tokens)]
    documents, wanted = [], tokens * MOST_CHARACTERS_PER_TOKEN
    for document in _json_lines(path):
        documents.append(document)
        if (wanted := wanted - len(str(document))) < 0:
            break
    if not documents:
        raise ValueError(f"{path} holds no text")
    return documents


def _json_lines(path: Path) -> Iterator[Document]:
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), b""), start=1):
            try:
                entry = json.loads(line) if line.removeprefix(BOM_UTF8).strip() else ""
            except (ValueError, RecursionError) as error:
                raise ValueError(f"line {number} of {path} is not JSON: {error}") from None
            if isinstance(entry, dict):
                entry = next(
                    (entry[key] for key in (*_TEXT_KEYS, "messages") if key in entry), None
                )
            if isinstance(entry, list) and all(_is_message(message) for message in entry):
                yield from [entry] if entry else ()
            elif isinstance(entry, str):
                yield from [entry] if entry.strip() else ()
            else:
                raise ValueError(
                    f"line {number} of {path} has no text: give a string, or an object with "
                    f"one of the keys {', '.join(_TEXT_KEYS)} or messages"
                )


def _is_message(entry: object) -> bool:
    return isinstance(entry, dict) and "role" in entry and isinstance(entry.get("content"), str)


def text_batches(subject: Pretrained, documents: list[Document], tokens: int) -> list[Inputs]:
    """The first `tokens` tokens of the documents, in pieces of the length that `compare` reads."""
    tokenizer = subject.tokenizer
    if tokenizer is None or getattr(subject.model, "main_input_name", None) != "input_ids":
        raise ValueError(
            "calibration text needs a model that reads text, with its tokenizer; "
            "for other inputs, pass calibration= to bitlathe.quantize"
        )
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
    return [
        {"input_ids": ids} for ids in torch.cat(written).split(language.WINDOW_TOKENS // length)
    ]


def _as_text(tokenizer: Any, document: Document) -> str:
    if isinstance(document, str):
        return document
    if tokenizer.chat_template:
        return str(tokenizer.apply_chat_template(document, tokenize=False))
    return "\n".join(message["content"] for message in document)


def _in_dtype(inputs: Inputs, dtype: torch.dtype) -> Inputs:
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}
