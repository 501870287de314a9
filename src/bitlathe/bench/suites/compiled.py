"""`bl.compile` beside the fastest peers: a language model, encoders, vision models and a UNet."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

from torch import Tensor

import bitlathe as bl
from bitlathe.bench import language, llama_cpp, peers, races
from bitlathe.bench.accuracy import Agreement
from bitlathe.bench.results import (
    SECONDS,
    TOKENS_PER_SECOND,
    Entry,
    Result,
    against_first,
)
from bitlathe.bench.suites import SCHEMES, Options
from bitlathe.bench.timing import interleave
from bitlathe.integrations import pretrained
from bitlathe.integrations.source import Source

# For a text encoder, the batch and length of each input.
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": (),
    "google-bert/bert-base-uncased": ((1, 128), (1, 384)),
    "sentence-transformers/all-MiniLM-L6-v2": ((32, 64),),
    "google/vit-base-patch16-224": (),
    "microsoft/resnet-50": (),
    "google/ddpm-cifar10-32": (),
}
PROMPT_TOKENS, DECODED_TOKENS, SCORED_TOKENS = (128, 1024), 32, 512


def run(options: Options) -> Iterator[Result]:
    for name in [options.model] if options.model else MODELS:
        source = Source.find(name)
        source.require_float()
        subject = pretrained.load(source)
        if subject.is_causal:
            yield from _language(name, subject, options)
        elif subject.reads_text:
            encoder = pretrained.load(source, head=False)
            for shape in MODELS.get(name) or ((1, 128),):
                yield races.encoder(name, encoder, shape, options)
            if source.file("modules.json"):
                yield races.padding(name, options)
        else:
            yield races.images(name, subject, options)


def _language(name: str, subject: pretrained.Pretrained, options: Options) -> Iterator[Result]:
    ours = {f"bitlathe {scheme}": bl.quantize(subject.twin().model, scheme) for scheme in SCHEMES}
    text, *_ = language.windows(subject, None, SCORED_TOKENS)
    lengths = {subject.at_most_context(n + DECODED_TOKENS) - DECODED_TOKENS for n in PROMPT_TOKENS}
    prompts = [text.repeat(n // len(text) + 1)[None, :n] for n in sorted(lengths)]
    with ExitStack() as stack:
        theirs, skipped = {}, {}
        try:
            if "llama.cpp" in options.peers:
                opened = stack.enter_context(llama_cpp.opened(subject.model, "Q8_0", "Q4_0"))
                theirs = {f"llama.cpp {format}": peer for format, peer in opened.items()}
        except peers.Unavailable as reason:
            skipped["llama.cpp"] = str(reason)
        figures = divergences(subject.model, ours, theirs, text)
        waits = []
        for label, model in ours.items():
            with options.step(f"Tracing {name} as {label}"):
                started = perf_counter()
                language.decode_rate(bl.compile(model, speculate=False), prompts[0][:, :2], 3)
                waits.append(Entry(label, perf_counter() - started, None))
        yield Result(f"{name}, compiling", SECONDS.name, tuple(waits))
        models = {"torch f32": subject.model, **ours}
        for ids in prompts:
            reading, decoding = speeds(models, theirs, ids, 10 * options.patience)
            for work, rates in (("decode after", decoding), ("prefill of", reading)):
                title = f"{name}, {work} {ids.shape[1]} tokens"
                yield against_first(title, TOKENS_PER_SECOND, rates, figures, skipped)


def divergences(
    reference: Any, ours: Mapping[str, Any], theirs: Mapping[str, llama_cpp.LlamaCpp], text: Tensor
) -> dict[str, dict[str, float]]:
    expected, figures = reference(text[None]).logits[0, :-1], {"torch f32": {"kl": 0.0}}
    for label in (*ours, *theirs):
        if label in ours:
            logits = ours[label](text[None]).logits[0]
        else:
            logits = theirs[label].feed(text.tolist(), every_position=True)
        agreement = Agreement()
        agreement.add(expected, logits[:-1], text[1:])
        figures[label] = {"kl": agreement.figures()["kl"]}
    return figures


def speeds(
    models: Mapping[str, Any], theirs: Mapping[str, llama_cpp.LlamaCpp], ids: Tensor, seconds: float
) -> tuple[dict[str, float], dict[str, float]]:
    """Tokens per second while reading `ids`, and then while decoding. Both sides choose tokens."""
    runs = {name: partial(language.generation_rates, model) for name, model in models.items()}
    runs |= {name: partial(llama_cpp.generation_rates, peer) for name, peer in theirs.items()}
    readings = defaultdict(list)

    def decode(name: str) -> float:
        reading, decoding = runs[name](ids, DECODED_TOKENS)
        readings[name].append(reading)
        return decoding

    decoding = interleave({name: partial(decode, name) for name in runs}, seconds)
    return {name: median(readings[name]) for name in runs}, decoding
