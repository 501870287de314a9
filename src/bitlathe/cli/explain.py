"""`bitlathe explain`"""

from collections import Counter
from dataclasses import asdict
from functools import partial
from typing import Annotated

import torch
import typer

import bitlathe as bl
from bitlathe.bench.peak import measure_peak
from bitlathe.bench.profile import time_steps
from bitlathe.bench.samples import forward, sample_inputs
from bitlathe.cli import options, output, profiles, request_options
from bitlathe.integrations.source import Source

_FIELDS = ("op", "kernel", "target", "problem", "rejected")


def run(
    model: options.Model,
    *,
    request: request_options.Basic,
    report: Annotated[
        bool, typer.Option("--report", help="Also list each layer's format, size and error.")
    ] = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="Compile the model, and time each step of its plan.")
    ] = False,
    threads: options.Threads = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Show which kernels run a model, and why each better one lost."""
    subject = request.load_quantized(Source.find(model, trust_remote_code))
    inputs = sample_inputs(subject)
    passes = {"forward pass": inputs}
    if subject.is_causal:
        passes = {"prefill": inputs, "decode": {"input_ids": inputs["input_ids"][:, :1]}}
    calls = {name: partial(forward, subject.model, batch) for name, batch in passes.items()}
    if profile:
        bl.compile(subject.model)
    with output.step("Tracing and timing" if profile else "Running"), torch.no_grad():
        peak = measure_peak() if profile else None
        timed = {name: time_steps(call) for name, call in calls.items() if profile}
        explained = {name: bl.explain(call) for name, call in calls.items()}

    if as_json:
        choices = [
            {"pass": name, "calls": calls, **{key: getattr(choice, key) for key in _FIELDS}}
            for name, explanation in explained.items()
            for choice, calls in Counter(explanation).items()
        ]
        found: dict[str, object] = {"model": model, "choices": choices}
        if peak:
            found["peak"] = asdict(peak)
            found["profile"] = {name: profiles.as_json(each, peak) for name, each in timed.items()}
        output.show_json(found)
        return
    if report:
        output.show(f"\n{bl.report(subject.model)}")
    for name, explanation in explained.items():
        if peak and timed[name].steps:
            profiles.show(name, timed[name], peak)
        else:  # which also says why no plan ran
            output.show(f"\n{name.capitalize()}\n{explanation}")
    if peak:
        profiles.show_peak(peak)
