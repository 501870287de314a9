"""What the default int8 costs published models on real data, beside what bfloat16 costs them."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import torch

import bitlathe as bl
from bitlathe.bench import real_samples
from bitlathe.bench.accuracy import scores
from bitlathe.bench.data import comparison_batches
from bitlathe.bench.results import MEGABYTES, Result, against_first
from bitlathe.bench.samples import Inputs
from bitlathe.bench.suites import Options
from bitlathe.integrations import pretrained
from bitlathe.integrations.source import Source


@dataclass(frozen=True)
class Model:
    head: bool = True  # without it, the last hidden states are compared
    shaped_the_rules: bool = False  # otherwise it is held out: it only checks the default's rules
    by_name_only: bool = False  # too large for every run


MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": Model(shaped_the_rules=True),
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": Model(shaped_the_rules=True, by_name_only=True),
    "openai-community/gpt2": Model(shaped_the_rules=True),
    "distilbert/distilgpt2": Model(),
    "EleutherAI/pythia-160m": Model(),
    "google/flan-t5-small": Model(shaped_the_rules=True),
    "google-t5/t5-small": Model(),
    "google-bert/bert-base-uncased": Model(head=False, shaped_the_rules=True),
    "FacebookAI/roberta-base": Model(head=False),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": Model(head=False),
    "sentence-transformers/all-MiniLM-L6-v2": Model(head=False),
    "sentence-transformers/all-mpnet-base-v2": Model(head=False),
    "openai/whisper-tiny": Model(),
    "facebook/wav2vec2-base-960h": Model(),
    "google/vit-base-patch16-224": Model(),
    "facebook/dinov2-small": Model(),
    "timm/resnet18.a1_in1k": Model(shaped_the_rules=True),
    "timm/resnet50.a1_in1k": Model(shaped_the_rules=True),
    "microsoft/resnet-50": Model(),
    "google/ddpm-cifar10-32": Model(),
}
TOKENS = 512
LABELLED_PICTURES = 56  # a classifier makes one prediction for each
OTHER_PICTURES = 10


def run(options: Options) -> Iterator[Result]:
    if options.model:
        yield _measure(options.model, options)
        return
    for name in (name for name, model in MODELS.items() if not model.by_name_only):
        try:
            yield _measure(name, options)
        except (ImportError, OSError) as reason:  # a package or a download is missing
            yield Result(name, MEGABYTES.name, (), {name: " ".join(str(reason).split())})


def _measure(name: str, options: Options) -> Result:
    listed, source = MODELS.get(name, Model()), Source.find(name)
    source.require_float()
    with options.step(f"Measuring {name}"):
        subject = pretrained.load(source, head=listed.head)
        batches, origin = _real_batches(subject)
        with warnings.catch_warnings(action="ignore"):  # they were given a moment ago
            halved = pretrained.load(source, torch.bfloat16, head=listed.head).model
        models = {
            "torch f32": subject.model,
            "torch bf16": halved,
            "bitlathe int8": bl.quantize(subject.twin().model),
        }
        figures = {label: score.figures() for label, score in scores(models, batches).items()}
    sizes = {label: bl.report(model).nbytes for label, model in models.items()}
    role = "shaped the default's rules" if listed.shaped_the_rules else "held out"
    return against_first(f"{name} ({role}), on {origin}", MEGABYTES, sizes, figures)


def _real_batches(subject: pretrained.Pretrained) -> tuple[list[Inputs], str]:
    if subject.reads_text:
        batches, origin = comparison_batches(subject, None, TOKENS)
        return batches, f"{TOKENS} tokens of {origin}"
    if getattr(subject.model, "main_input_name", None) in ("input_features", "input_values"):
        return real_samples.speech(subject), "54 s of speech"
    labels = "Classification" in type(subject.model).__name__
    count = LABELLED_PICTURES if labels else OTHER_PICTURES
    return real_samples.photographs(subject, count), f"{count} photographs"
