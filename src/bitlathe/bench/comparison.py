"""A float model beside its quantized form: size, speed and output error."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import bitlathe as bl
from bitlathe.bench import language
from bitlathe.bench.accuracy import closeness
from bitlathe.bench.samples import forward, sample_inputs
from bitlathe.bench.timing import median_seconds
from bitlathe.integrations.pretrained import Pretrained

DEFAULT_TOKENS = 1024
_SECONDS = 1.0  # for each timing; a slow model takes longer, for the fewest rounds

Sides = dict[str, dict[str, float]]  # "float" and "quantized", each with its figures by name


@dataclass(frozen=True)
class Comparison:
    sides: Sides
    sample: str | None = None  # what the models were run on


def compare(
    original: Pretrained, quantized: Any, text: str | None = None, tokens: int = DEFAULT_TOKENS
) -> Comparison:
    """Run both on `text`, or on a sample that suits the model."""
    models = {"float": original.model, "quantized": quantized}
    _require_same_shapes(*models.values())
    with torch.no_grad():
        if original.is_causal:
            measured = _language_models(original, models, text, tokens)
        else:
            measured = _one_pass(original, models, text)
    sides = {
        side: {"bytes": bl.report(model).nbytes, **measured.sides[side]}
        for side, model in models.items()
    }
    return Comparison(sides, measured.sample)


def _require_same_shapes(original: Any, quantized: Any) -> None:
    ours, theirs = (
        {name: list(weight.shape) for name, weight in model.named_parameters()}
        for model in (original, quantized)
    )
    for name in sorted(ours.keys() & theirs.keys()):
        if ours[name] != theirs[name]:
            raise ValueError(
                f"these are different models: {name} is {ours[name]} and {theirs[name]}"
            )
    kinds = type(original).__name__, type(quantized).__name__
    if kinds[0] != kinds[1]:
        raise ValueError(f"these are different models: a {kinds[0]} and a {kinds[1]}")


def _language_models(
    original: Pretrained, models: dict[str, Any], text: str | None, tokens: int
) -> Comparison:
    agreements = language.agreements(models, language.windows(original, text, tokens))
    prompt = language.prompt(original)
    prefill = language.prefill_rates(models, prompt, _SECONDS)
    decode = language.decode_rates(models, prompt, _SECONDS)
    sides = {
        side: {
            "decode_tokens_per_second": decode[side],
            "prefill_tokens_per_second": prefill[side],
            **agreements[side].figures(),
        }
        for side in models
    }
    read = "the given text" if text else "the built-in text"
    count = agreements["float"].predictions
    return Comparison(
        sides, f"{count} tokens of {read}" if original.tokenizer else f"{count} random tokens"
    )


def _one_pass(original: Pretrained, models: dict[str, Any], text: str | None) -> Comparison:
    inputs = sample_inputs(original, text)
    if text is not None and not any(name.endswith("input_ids") for name in inputs):
        raise ValueError(f"a {type(original.model).__name__} reads no text")
    passes = {side: partial(forward, model, inputs) for side, model in models.items()}
    outputs = {side: run() for side, run in passes.items()}
    times = median_seconds(passes, _SECONDS)
    sides = {
        side: {"forward_ms": times[side] * 1e3, **closeness(outputs["float"], outputs[side])}
        for side in models
    }
    shapes = (f"{name} {'x'.join(map(str, x.shape))}" for name, x in inputs.items())
    return Comparison(sides, ", ".join(shapes))
