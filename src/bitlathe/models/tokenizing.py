"""Turning a string into a model's arguments, with the tokenizer that belongs to the model."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from bitlathe.models.libraries import library_models
from bitlathe.models.pipelines import takes_prompts

WINDOW_TOKENS = 512  # a longer text is read in pieces of this many

Tokenize = Callable[[str], Iterator[Any]]  # from one text to its batches


def own_tokenizer(model: Any) -> Tokenize | None:
    """A model holds its tokenizer, or else has it beside the files that it was loaded from."""
    if takes_prompts(model):
        return lambda text: iter([{"prompt": text}])
    held = getattr(model, "tokenizer", None)
    if held is not None and isinstance(model, nn.Sequential):  # of sentence-transformers
        return partial(_sentence_features, model)
    for _, owned in library_models(model):
        if getattr(owned, "main_input_name", None) == "input_ids":
            found = held or _saved_tokenizer(owned.name_or_path)
            return partial(_windows, found, owned) if found else None
    return None


def _sentence_features(model: Any, text: str) -> Iterator[Any]:
    """As `encode` prepares a text, which includes cutting it to the model's length."""
    preprocess = getattr(model, "preprocess", None) or model.tokenize  # its older name
    features = preprocess([text]).items()
    yield ({key: x.to(model.device) if torch.is_tensor(x) else x for key, x in features},)


def _saved_tokenizer(name: Any) -> Any:
    import transformers  # the model is one of its own, so it is installed

    if not name:
        return None
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError):
        return None
    # Given none of its files, transformers makes one up that knows only the special tokens.
    ordinary = set(tokenizer.encode("a", add_special_tokens=False)) - {*tokenizer.all_special_ids}
    return tokenizer if tokenizer.decode(sorted(ordinary)).strip() else None


def _windows(tokenizer: Any, model: Any, text: str) -> Iterator[Any]:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    length = min(n for n in (WINDOW_TOKENS, tokenizer.model_max_length, positions) if n > 0)
    pieces = tokenizer([text], truncation=True, max_length=length, return_overflowing_tokens=True)
    for piece in pieces["input_ids"]:
        ids = torch.tensor([piece], dtype=torch.long, device=model.device)
        batch = {"input_ids": ids}
        if "decoder_input_ids" in inspect.signature(model.forward).parameters:
            batch["decoder_input_ids"] = ids  # so that the decoder's layers see text too
        yield batch
