"""A LoRA on a quantized language model, beside one on float32 and on bfloat16."""

import copy
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import bitlathe as bl
from bitlathe.bench import language
from bitlathe.bench.results import MEGABYTES, SECONDS, TOKENS_PER_SECOND, Result, against_first
from bitlathe.bench.samples import token_ids
from bitlathe.bench.suites import SCHEMES, Options
from bitlathe.integrations.extras import require

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, BATCH, TOKENS, STEPS = 8, 2, 256, 6
_LEARNING_RATE = 2e-3


@dataclass
class _Run:
    """One contender's training, all on one batch, from the same first adapter as the others'."""

    model: Any
    optimizer: torch.optim.Optimizer
    ids: Tensor
    rounds_gradients: bool = False
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)

    @classmethod
    def on(cls, base: Any, ids: Tensor) -> "_Run":
        peft = require("peft", "bench")
        torch.manual_seed(0)
        model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, target_modules="all-linear"))
        learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return cls(model, torch.optim.AdamW(learning, lr=_LEARNING_RATE), ids)

    def step(self) -> None:
        started = perf_counter()
        with torch.enable_grad(), bl.round_gradients(self.rounds_gradients):
            loss = _loss(self.model, self.ids)
            loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.seconds.append(perf_counter() - started)
        self.losses.append(loss.item())

    def first_step(self) -> int:
        """Returns the most bytes held at once: the weights, and all that the step allocates."""
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
            self.step()
        self.seconds.clear()
        with tempfile.TemporaryDirectory() as folder:
            trace.export_chrome_trace(path := f"{folder}/trace.json")
            events = json.loads(Path(path).read_bytes())["traceEvents"]
        changes = sorted((e["ts"], e["args"]["Bytes"]) for e in events if e["name"] == "[memory]")
        return bl.report(self.model).nbytes + int(max(accumulate(size for _, size in changes)))


def run(options: Options) -> Iterator[Result]:
    subject, title = options.float_model(MODEL), options.model or MODEL
    if not subject.is_causal:
        raise ValueError(f"the train suite needs a causal language model; {title} is not one")
    text = token_ids(subject, None, BATCH * subject.at_most_context(TOKENS))[0]
    ids = text[: len(text) // BATCH * BATCH].view(BATCH, -1)
    with options.step("Quantizing"):
        quantized = {scheme: bl.quantize(subject.twin().model, scheme) for scheme in SCHEMES}
    bases = {
        "torch f32": subject.twin().model,
        "torch bf16": subject.twin().model.bfloat16(),
        **{f"bitlathe {scheme}": copy.deepcopy(base) for scheme, base in quantized.items()},
    }
    runs = {name: _Run.on(base, ids) for name, base in bases.items()}
    rounding = _Run.on(quantized[SCHEMES[0]], ids)
    runs[f"bitlathe {SCHEMES[0]}, rounded gradients"] = replace(rounding, rounds_gradients=True)
    with options.step(f"Training for {STEPS} steps, in turns"):
        peaks = {name: each.first_step() for name, each in runs.items()}
        for _ in range(STEPS - 1):
            for each in runs.values():
                each.step()

    shown = sorted({1, *range(2, STEPS + 1, 2)})
    curves = {name: {f"loss_{n}": each.losses[n - 1] for n in shown} for name, each in runs.items()}
    times = {name: median(each.seconds) for name, each in runs.items()}
    work = f"{title}, rank {RANK}, a step on {BATCH} x {ids.shape[1]} tokens"
    yield against_first(work, SECONDS, times, curves)
    yield against_first("peak memory of tensors", MEGABYTES, peaks)
    base, trained = quantized[SCHEMES[-1]], runs[f"bitlathe {SCHEMES[-1]}"]
    yield _afterwards(base, trained, language.prompt(subject), options)


def _afterwards(base: Any, trained: _Run, prompt: Tensor, options: Options) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        bl.save(bl.merge_adapters(copy.deepcopy(trained.model.eval())), folder)
        models = {
            "no adapter": base,
            "unmerged": trained.model,
            "merged and saved": bl.load(folder),
        }
    figures = {
        name: {"loss": _loss(model, trained.ids).item(), "bytes": bl.report(model).nbytes}
        for name, model in models.items()
    }
    with options.step("Tracing and decoding"):
        compiled = {name: bl.compile(model, speculate=False) for name, model in models.items()}
        rates = language.decode_rates(compiled, prompt, 5 * options.patience)
    return against_first(f"compiled decode at {SCHEMES[-1]}", TOKENS_PER_SECOND, rates, figures)


def _loss(model: Any, ids: Tensor) -> Tensor:
    loss: Tensor = model(ids, labels=ids, use_cache=False).loss
    return loss
