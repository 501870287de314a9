"""A language model's size against its KL in each scheme, beside llama.cpp's formats."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from time import perf_counter
from typing import Any

from torch import Tensor

import bitlathe as bl
from bitlathe.bench import language, llama_cpp
from bitlathe.bench.accuracy import Agreement
from bitlathe.bench.calibration import CALIBRATION_TOKENS, text_batches, written_batches
from bitlathe.bench.peers import Unavailable
from bitlathe.bench.results import MEGABYTES, Result, against_first
from bitlathe.bench.suites import Options

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCORED_TOKENS = 512  # of each of the two texts
PLAIN = ("int3", "int4", "nf4", "int5", "int6", "int8")
CALIBRATED = ("int3", "int4", "int5")
SELF_CALIBRATED = ("int4",)
# Where rows are no multiple of 256, llama.cpp writes other types in place of its K and XS ones.
LLAMA_CPP = ("Q4_0", "IQ4_XS", "Q4_K_M", "Q5_K_M", "Q8_0")
LLAMA_CPP_CALIBRATED = ("IQ4_XS", "Q4_K_M")

Reader = Callable[[Tensor], Tensor]  # from tokens to the logits at each


def run(options: Options) -> Iterator[Result]:
    """`kl` is on a part of Python's language reference, and `kl_prose` on the built-in text.

    Calibration reads another part of that reference: similar to the first, unrelated to the second.
    """
    subject = options.float_model(MODEL)
    if not subject.is_causal or subject.tokenizer is None:
        raise ValueError("the schemes suite needs a causal language model with its tokenizer")
    topics = import_module("pydoc_data.topics").topics
    texts = {"kl": topics["types"], "kl_prose": None}
    windows = {
        name: language.windows(subject, text, SCORED_TOKENS)[0] for name, text in texts.items()
    }
    expected = {name: _logits(subject.model, ids) for name, ids in windows.items()}
    sizes, figures, skipped = {"torch f32": bl.report(subject.model).nbytes}, {}, {}

    def score(name: str, size: int, read: Reader, **more: float) -> None:
        totals = {text: Agreement() for text in windows}
        for text, ids in windows.items():
            totals[text].add(expected[text][:-1], read(ids)[:-1], ids[1:])
        sizes[name] = size
        figures[name] = {text: total.figures()["kl"] for text, total in totals.items()} | more

    def score_ours(name: str, scheme: str, **settings: Any) -> None:
        started = perf_counter()
        with options.step(f"Quantizing for {name}"):
            model = bl.quantize(subject.twin().model, scheme, **settings)
        seconds = perf_counter() - started
        score(name, bl.report(model).nbytes, partial(_logits, model), seconds=seconds)

    for scheme in PLAIN:
        score_ours(f"bitlathe: {scheme}", scheme)
    similar = text_batches(subject, [topics["compound"]], CALIBRATION_TOKENS)
    for scheme in CALIBRATED:
        score_ours(f"bitlathe, calibrated: {scheme}", scheme, calibration=similar)
    for scheme in SELF_CALIBRATED:
        written = written_batches(subject, CALIBRATION_TOKENS)
        score_ours(f"bitlathe, on its own text: {scheme}", scheme, calibration=written)
    try:
        for label, formats, batches in (
            ("llama.cpp", LLAMA_CPP, []),
            ("llama.cpp, with an importance matrix", LLAMA_CPP_CALIBRATED, similar),
        ):
            with llama_cpp.opened(subject.model, *formats, calibration=batches) as peers:
                for name, peer in peers.items():
                    score(f"{label}: {name}", peer.nbytes, partial(_peer_logits, peer))
    except Unavailable as reason:
        skipped["llama.cpp"] = str(reason)
    yield against_first(
        f"size and KL of {options.model or MODEL}", MEGABYTES, sizes, figures, skipped
    )


def _logits(model: Any, ids: Tensor) -> Tensor:
    logits: Tensor = model(ids[None], use_cache=False).logits[0]
    return logits


def _peer_logits(peer: llama_cpp.LlamaCpp, ids: Tensor) -> Tensor:
    peer.reset()
    return peer.feed(ids.tolist(), every_position=True)
