"""A compiled model's forward pass beside torch's bfloat16, ONNX Runtime and OpenVINO."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

import bitlathe as bl
from bitlathe.bench import peers, real_samples
from bitlathe.bench.accuracy import Score, closeness
from bitlathe.bench.answers import Answer, answer
from bitlathe.bench.results import MILLISECONDS, Result, against_first
from bitlathe.bench.samples import Inputs, pictures, sample_inputs, token_ids
from bitlathe.bench.suites import Options
from bitlathe.bench.text import sample_text
from bitlathe.bench.timing import median_seconds
from bitlathe.integrations.extras import MissingExtra, require
from bitlathe.integrations.pretrained import Pretrained

CALIBRATION_BATCHES = 12
SCORED_PICTURES = 4
DENOISED_AT_ONCE = 2  # as with classifier-free guidance
SENTENCES, SENTENCE_TOKENS, PADDING = 32, 128, 0.6
_SECONDS = 5


@dataclass(frozen=True)
class Course:
    """What every contender runs on. All tensors have one shape."""

    keyword: str
    scored: Sequence[Tensor]  # the first is also timed
    calibration: Sequence[Tensor]
    others: Inputs
    static: bool = False  # whether bitlathe enters a calibrated model too


def encoder(name: str, subject: Pretrained, shape: tuple[int, int], options: Options) -> Result:
    """Overlapping pieces of the built-in text: its start is scored, and the rest calibrates."""
    batch, length = shape[0], subject.at_most_context(shape[1])
    text, count = token_ids(subject, None, 1 << 12)[0], (1 + CALIBRATION_BATCHES) * batch
    starts = torch.linspace(0, max(len(text) - length, 0), count).long()
    rows = torch.stack([text[start : start + length] for start in starts])
    if subject.tokenizer is not None and subject.tokenizer.num_special_tokens_to_add() == 2:
        rows[:, 0], rows[:, -1] = text[0], text[-1]
    first, *rest = rows.split(batch)
    course = Course("input_ids", [first], rest, {})
    return race(f"{name}, {batch} x {rows.shape[1]}", subject, course, options)


def images(name: str, subject: Pretrained, options: Options) -> Result:
    (keyword, image), *others = sample_inputs(subject).items()
    if image.dim() != 4:
        raise ValueError(f"the compiled suite needs a model of text or images; {name} is not one")
    batch = DENOISED_AT_ONCE if keyword == "sample" else 1
    count = (SCORED_PICTURES + CALIBRATION_BATCHES) * batch
    try:
        found = [each[keyword] for each in real_samples.photographs(subject, count, one_step=True)]
        kind = "photographs"
    except (MissingExtra, ValueError):  # there are none, or the model cannot read them
        made_up = pictures(subject) if batch == 1 else iter(partial(torch.randn_like, image), None)
        found, kind = list(islice(made_up, count)), "made-up pictures"
    batches = torch.cat(found).split(batch)
    scored, calibration = batches[:SCORED_PICTURES], batches[SCORED_PICTURES:]
    static = batch == 1 and not _is_transformer(subject.model)
    course = Course(keyword, scored, calibration, dict(others), static)
    return race(f"{name}, batch {batch}, {kind}", subject, course, options)


def race(work: str, subject: Pretrained, course: Course, options: Options) -> Result:
    wrapped = partial(peers.OfOneTensor, keyword=course.keyword, others=course.others)
    model, x, transformer = wrapped(subject.model), course.scored[0], _is_transformer(subject.model)
    # ONNX Runtime is at its best with dynamic scales for a transformer, and static ones otherwise.
    scales, for_onnx = ("dynamic", ()) if transformer else ("static", course.calibration)
    makers: dict[str, tuple[str, Callable[[], Any]]] = {
        "bf16": ("torch bf16", lambda: nn.Module.bfloat16(wrapped(copy.deepcopy(subject.model)))),
        "onnxruntime": (
            f"ONNX Runtime {scales} int8",
            partial(peers.onnx_runtime, model, x, for_onnx),
        ),
        "openvino": (
            "OpenVINO int8",
            partial(peers.openvino, model, x, course.calibration, transformer=transformer),
        ),
    }
    with options.step(f"Preparing the peers for {work}"):
        theirs, skipped = peers.recruit(dict(makers[n] for n in makers if n in options.peers))

    eager = bl.quantize(wrapped(subject.twin().model))
    compiled = {"bitlathe int8": copy.deepcopy(eager)}
    if course.static:
        static, twin = bl.Scheme("int8", static=True), wrapped(subject.twin().model)
        compiled["bitlathe static int8"] = bl.quantize(twin, static, calibration=course.calibration)
    for label, each in compiled.items():
        with options.step(f"Tracing {work} as {label}"):
            bl.compile(each.model)
            each(x)

    calls = {"torch f32": model, **theirs, "bitlathe int8, not compiled": eager, **compiled}
    logits = answer(subject.model, {course.keyword: x, **course.others}).are_logits
    outputs = {name: torch.cat([*map(call, course.scored)]) for name, call in calls.items()}
    figures = {name: _figures(outputs["torch f32"], outputs[name], logits) for name in calls}
    works = {name: partial(call, x) for name, call in calls.items()}
    times = median_seconds(works, _SECONDS * options.patience, settle=True)
    return against_first(work, MILLISECONDS, times, figures, skipped)


def padding(name: str, options: Options) -> Result:
    """`SentenceTransformer.encode` of a full batch, and of one that is mostly padding."""
    work = f"{name}, encoding {SENTENCES} texts of up to {SENTENCE_TOKENS} tokens"
    try:
        library = require("sentence_transformers", "bench")
    except MissingExtra as reason:
        return Result(work, MILLISECONDS.name, (), {"sentence-transformers": str(reason)})
    model = bl.compile(bl.quantize(library.SentenceTransformer(name, device="cpu")))
    ids = model.tokenizer.encode(sample_text(), add_special_tokens=False, verbose=False)
    special = model.tokenizer.num_special_tokens_to_add()

    def texts(lengths: Sequence[int]) -> list[str]:
        pieces = (ids[16 * n : 16 * n + length - special] for n, length in enumerate(lengths))
        return [model.tokenizer.decode(piece) for piece in pieces]

    model.max_seq_length = SENTENCE_TOKENS
    short = round(((1 - PADDING) * SENTENCES - 1) * SENTENCE_TOKENS / (SENTENCES - 1))
    batches = {
        "bitlathe int8, no padding": texts([SENTENCE_TOKENS] * SENTENCES),
        f"bitlathe int8, {PADDING:.0%} padding": texts(
            [SENTENCE_TOKENS, *[short] * (SENTENCES - 1)]
        ),
    }
    works = {
        label: partial(model.encode, batch, batch_size=SENTENCES)
        for label, batch in batches.items()
    }
    with options.step(f"Tracing and timing {work}"):
        return against_first(work, MILLISECONDS, median_seconds(works, _SECONDS * options.patience))


def _figures(expected: Tensor, found: Tensor, logits: bool) -> dict[str, float]:
    score = Score()
    score.add(*(Answer(each.flatten(0, -2), logits) for each in (expected, found)))
    return closeness(expected, found) | score.figures()


def _is_transformer(model: nn.Module) -> bool:
    """Whether it has more weights in matrices than in filters."""
    matrices, filters = (
        sum(weight.numel() for weight in model.parameters() if weight.dim() == axes)
        for axes in (2, 4)
    )
    return matrices > filters
