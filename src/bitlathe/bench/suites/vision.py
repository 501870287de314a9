"""Convolutional models with `quantize` alone: a classifier, and one step of a diffusion model."""

from collections.abc import Iterator

import bitlathe as bl
from bitlathe.bench.peers import OfOneTensor
from bitlathe.bench.results import MEGABYTES, MILLISECONDS, Result, against_first
from bitlathe.bench.samples import sample_inputs
from bitlathe.bench.suites import Options
from bitlathe.bench.suites.conv import both_formats
from bitlathe.integrations import pretrained
from bitlathe.integrations.source import Source

MODELS = ("microsoft/resnet-50", "google/ddpm-cifar10-32")


def run(options: Options) -> Iterator[Result]:
    for name in [options.model] if options.model else MODELS:
        source = Source.find(name)
        source.require_float()
        subject = pretrained.load(source)
        (key, image), *others = sample_inputs(subject).items()
        if image.dim() != 4:
            raise ValueError(f"the vision suite needs a model of images; {name} is not one")
        models = {"torch f32": subject.model, "bitlathe int8": bl.quantize(subject.twin().model)}
        sizes = {label: bl.report(model).nbytes for label, model in models.items()}
        yield against_first(f"{name}, size", MEGABYTES, sizes)
        theirs, ours = (OfOneTensor(model, key, dict(others)) for model in models.values())
        yield both_formats(
            f"{name}, batch 1", MILLISECONDS, theirs, ours, image, 6 * options.patience
        )
