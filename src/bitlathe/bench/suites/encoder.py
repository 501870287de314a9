"""A text encoder on one sequence: time, and the error of its last hidden states."""

from collections.abc import Iterator
from functools import partial

import bitlathe as bl
from bitlathe.bench import language, peers
from bitlathe.bench.results import MILLISECONDS, Result
from bitlathe.bench.suites import SCHEMES, Options

MODEL = "google-bert/bert-base-uncased"


def run(options: Options) -> Iterator[Result]:
    subject, title = options.float_model(MODEL, head=False), options.model or MODEL
    if subject.model.main_input_name != "input_ids" or subject.model.config.is_encoder_decoder:
        raise ValueError(f"the encoder suite needs a text encoder; {title} is not one")
    hidden_states = partial(peers.OfOneTensor, keyword="input_ids")
    model, ids = hidden_states(subject.model), language.prompt(subject)
    yield peers.race(
        f"{title}, 1 x {ids.numel()}",
        MILLISECONDS,
        model,
        ids,
        {scheme: hidden_states(bl.quantize(subject.twin().model, scheme)) for scheme in SCHEMES},
        4 * options.patience,
    )
