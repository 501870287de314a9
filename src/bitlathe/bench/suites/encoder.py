"""A text encoder on one sequence: time, and the error of its last hidden states."""

from collections.abc import Iterator

from torch import Tensor, nn

import bitlathe as bl
from bitlathe.bench import language, peers
from bitlathe.bench.results import MILLISECONDS, Result
from bitlathe.bench.samples import forward
from bitlathe.bench.suites import SCHEMES, Options

MODEL = "google-bert/bert-base-uncased"


class _HiddenStates(nn.Module):
    """From one tensor to another, as the peers need."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, ids: Tensor) -> Tensor:
        return forward(self.model, {"input_ids": ids})


def run(options: Options) -> Iterator[Result]:
    subject, title = options.float_model(MODEL, head=False), options.model or MODEL
    if subject.model.main_input_name != "input_ids" or subject.model.config.is_encoder_decoder:
        raise ValueError(f"the encoder suite needs a text encoder; {title} is not one")
    model, ids = _HiddenStates(subject.model), language.prompt(subject)
    yield peers.race(
        f"{title}, 1 x {ids.numel()}",
        MILLISECONDS,
        model,
        ids,
        {scheme: _HiddenStates(bl.quantize(subject.twin().model, scheme)) for scheme in SCHEMES},
        4 * options.patience,
    )
