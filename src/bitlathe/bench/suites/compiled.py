"""`bl.compile` beside llama.cpp and ONNX Runtime: a language model, two encoders and a ResNet."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import islice
from statistics import median
from time import perf_counter
from typing import Any

from torch import Tensor, nn

import bitlathe as bl
from bitlathe.bench import language, llama_cpp, peers
from bitlathe.bench.accuracy import Agreement, closeness
from bitlathe.bench.results import (
    MILLISECONDS,
    SECONDS,
    TOKENS_PER_SECOND,
    Entry,
    Result,
    against_first,
)
from bitlathe.bench.samples import forward, pictures, sample_inputs, token_ids
from bitlathe.bench.suites import SCHEMES, Options
from bitlathe.bench.timing import interleave, median_seconds
from bitlathe.integrations import pretrained
from bitlathe.integrations.source import Source

# Each with the batch and length of its input, if it is a text encoder.
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": None,
    "google-bert/bert-base-uncased": (1, 128),
    "sentence-transformers/all-MiniLM-L6-v2": (32, 64),
    "microsoft/resnet-50": None,
}
PROMPT_TOKENS, DECODED_TOKENS, SCORED_TOKENS = (128, 1024), 32, 512
CALIBRATION_PICTURES = 8


def run(options: Options) -> Iterator[Result]:
    for name in [options.model] if options.model else MODELS:
        source = Source.find(name)
        source.require_float()
        subject = pretrained.load(source)
        if subject.is_causal:
            yield from _language(name, subject, options)
        elif getattr(subject.model, "main_input_name", None) == "input_ids":
            yield _encoder(name, pretrained.load(source, head=False), options)
        else:
            yield _classifier(name, subject, options)


def _language(name: str, subject: pretrained.Pretrained, options: Options) -> Iterator[Result]:
    ours = {f"bitlathe {scheme}": bl.quantize(subject.twin().model, scheme) for scheme in SCHEMES}
    text, *_ = language.windows(subject, None, SCORED_TOKENS)
    lengths = {subject.at_most_context(n + DECODED_TOKENS) - DECODED_TOKENS for n in PROMPT_TOKENS}
    prompts = [text.repeat(n // len(text) + 1)[None, :n] for n in sorted(lengths)]
    with ExitStack() as stack:
        theirs, skipped = {}, {}
        try:
            opened = stack.enter_context(llama_cpp.opened(subject.model, "Q8_0", "Q4_0"))
            theirs = {f"llama.cpp {format}": peer for format, peer in opened.items()}
        except peers.Unavailable as reason:
            skipped["llama.cpp"] = str(reason)
        figures = divergences(subject.model, ours, theirs, text)
        waits = []
        for label, model in ours.items():
            with options.step(f"Tracing {name} as {label}"):
                started = perf_counter()
                language.decode_rate(bl.compile(model), prompts[0][:, :2], 3)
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
    runs |= {name: partial(_peer_rates, peer) for name, peer in theirs.items()}
    readings = defaultdict(list)

    def decode(name: str) -> float:
        reading, decoding = runs[name](ids, DECODED_TOKENS)
        readings[name].append(reading)
        return decoding

    decoding = interleave({name: partial(decode, name) for name in runs}, seconds)
    return {name: median(readings[name]) for name in runs}, decoding


def _peer_rates(peer: llama_cpp.LlamaCpp, ids: Tensor, tokens: int) -> tuple[float, float]:
    peer.reset()
    started = perf_counter()
    logits, read = peer.feed(ids[0].tolist()), perf_counter()
    for _ in range(tokens - 1):
        logits = peer.feed([int(logits.numpy().argmax())])
    return ids.numel() / (read - started), (tokens - 1) / (perf_counter() - read)


class _OfOneTensor(nn.Module):
    """From one tensor to another, as the peers need."""

    def __init__(self, model: nn.Module, keyword: str) -> None:
        super().__init__()
        self.model, self.keyword = model, keyword
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        return forward(self.model, {self.keyword: x})


def _encoder(name: str, subject: pretrained.Pretrained, options: Options) -> Result:
    batch, length = MODELS.get(name) or (1, 128)
    text = token_ids(subject, None, subject.at_most_context(512))[0]
    windows = text.unfold(0, min(length, len(text)), max(1, (len(text) - length) // batch))
    ids, model = windows[:batch].contiguous(), _OfOneTensor(subject.model, "input_ids")
    ours = _OfOneTensor(bl.quantize(subject.twin().model), "input_ids")
    work, peer = f"{name}, {len(ids)} x {ids.shape[1]}", partial(peers.onnx_runtime, model, ids)
    return race(work, model, {"ONNX Runtime int8": peer}, {"bitlathe int8": ours}, ids, options)


def _classifier(name: str, subject: pretrained.Pretrained, options: Options) -> Result:
    (keyword, image), *others = sample_inputs(subject).items()
    if others or keyword != "pixel_values":
        raise ValueError(f"the compiled suite needs a model of text or images; {name} is not one")
    model = _OfOneTensor(subject.model, keyword)
    batches = list(islice(pictures(subject), 1, 1 + CALIBRATION_PICTURES))  # the first is scored
    static = bl.Scheme("int8", static=True)
    dynamic, fixed = (_OfOneTensor(subject.twin().model, keyword) for _ in range(2))
    ours = {
        "bitlathe int8": bl.quantize(dynamic),
        "bitlathe static int8": bl.quantize(fixed, static, calibration=batches),
    }
    peer = partial(peers.onnx_runtime, model, image, batches)
    return race(f"{name}, batch 1", model, {"ONNX Runtime static int8": peer}, ours, image, options)


def race(
    work: str,
    model: nn.Module,
    makers: Mapping[str, Callable[[], Any]],
    ours: Mapping[str, _OfOneTensor],
    x: Tensor,
    options: Options,
) -> Result:
    theirs, skipped = peers.recruit(makers)
    for label, each in ours.items():
        with options.step(f"Tracing {work} as {label}"):
            bl.compile(each.model)
            each(x)
    calls = {"torch f32": model, **theirs, **ours}
    times = median_seconds({n: partial(call, x) for n, call in calls.items()}, 5 * options.patience)
    figures = {name: closeness(model(x), call(x)) for name, call in calls.items()}
    return against_first(work, MILLISECONDS, times, figures, skipped)
