"""Recurrent layers: int8 and f32 inference, an f32 training step, and long sequences."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial

import torch
from torch import Tensor, nn

import bitlathe as bl
from bitlathe.bench import peers
from bitlathe.bench.accuracy import closeness
from bitlathe.bench.results import MILLISECONDS, Result, against_first
from bitlathe.bench.suites import Options
from bitlathe.bench.timing import median_seconds

KINDS = ("LSTM", "GRU", "RNN")
INPUTS, HIDDEN, LAYERS, STEPS = 256, 512, 2, 100
BATCHES = (1, 32)


class _Output(nn.Module):
    """A recurrent module without its final states."""

    def __init__(self, recurrent: nn.Module) -> None:
        super().__init__()
        self.recurrent = recurrent

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.recurrent(x)[0]
        return output


def run(options: Options) -> Iterator[Result]:
    for kind in KINDS:
        for batch in BATCHES:
            yield inference(kind, batch, 3 * options.patience)
            yield training(kind, batch, 3 * options.patience)
    yield longer(2 * options.patience)


def inference(kind: str, batch: int, seconds: float) -> Result:
    (theirs, ours), x = _models(kind), torch.randn(STEPS, batch, INPUTS)
    others, skipped = peers.recruit({"ONNX Runtime": partial(peers.onnx_runtime, theirs, x)})
    static = bl.Scheme("int8", static=True)
    calls = {
        "torch f32": theirs,
        **others,
        "bitlathe f32": ours,
        "bitlathe int8": bl.quantize(deepcopy(theirs)),
        "bitlathe u8": bl.quantize(
            deepcopy(theirs), static, calibration=torch.randn(STEPS, 4, INPUTS)
        ),
    }
    times = median_seconds({name: partial(call, x) for name, call in calls.items()}, seconds)
    expected = theirs(x)
    figures = {name: closeness(expected, call(x)) for name, call in calls.items()}
    return against_first(f"{kind}, batch {batch}", MILLISECONDS, times, figures, skipped)


def training(kind: str, batch: int, seconds: float) -> Result:
    (theirs, ours), x = _models(kind), torch.randn(STEPS, batch, INPUTS)

    def step(model: nn.Module) -> Tensor:
        with torch.enable_grad():
            return torch.autograd.grad(model(x).square().mean(), list(model.parameters()))[0]

    steps: dict[str, Callable[[], Tensor]] = {
        "torch f32": partial(step, theirs),
        "bitlathe f32": partial(step, ours),
    }
    times, expected = median_seconds(steps, seconds), step(theirs)
    figures = {name: closeness(expected, work()) for name, work in steps.items()}
    return against_first(f"{kind}, batch {batch}, training step", MILLISECONDS, times, figures)


def longer(seconds: float) -> Result:
    model = bl.quantize(_models("LSTM")[0])
    lengths = (STEPS, 10 * STEPS)
    works = {f"{n} steps": partial(model, torch.randn(n, 4, INPUTS)) for n in lengths}
    return against_first("int8 LSTM, batch 4", MILLISECONDS, median_seconds(works, seconds))


def _models(kind: str) -> tuple[nn.Module, nn.Module]:
    theirs, ours = (_Output(getattr(owner, kind)(INPUTS, HIDDEN, LAYERS)) for owner in (nn, bl.nn))
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours
