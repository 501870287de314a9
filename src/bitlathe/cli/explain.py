"""`bitlathe explain`"""

from collections import Counter
from typing import Annotated

import torch
import typer

import bitlathe as bl
from bitlathe.bench.samples import forward, sample_inputs
from bitlathe.cli import options, output, request_options
from bitlathe.integrations.source import Source

_FIELDS = ("op", "kernel", "target", "problem", "rejected")


def run(
    model: options.Model,
    *,
    request: request_options.Basic,
    report: Annotated[
        bool, typer.Option("--report", help="Also list each layer's format, size and error.")
    ] = False,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Show which kernels run a model, and why each better one lost."""
    subject = request.load_quantized(Source.find(model, trust_remote_code))
    inputs = sample_inputs(subject)
    passes = {"forward pass": inputs}
    if subject.is_causal:
        passes = {"prefill": inputs, "decode": {"input_ids": inputs["input_ids"][:, :1]}}
    with output.step("Running"), torch.no_grad():
        explained = {
            name: bl.explain(forward, subject.model, batch) for name, batch in passes.items()
        }

    if as_json:
        choices = [
            {"pass": name, "calls": calls, **{key: getattr(choice, key) for key in _FIELDS}}
            for name, explanation in explained.items()
            for choice, calls in Counter(explanation).items()
        ]
        output.show_json({"model": model, "choices": choices})
        return
    if report:
        output.show(f"\n{bl.report(subject.model)}")
    for name, explanation in explained.items():
        output.show(f"\n{name.capitalize()}\n{explanation}")
