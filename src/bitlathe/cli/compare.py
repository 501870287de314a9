"""`bitlathe compare`"""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from bitlathe.bench import plots
from bitlathe.bench.comparison import DEFAULT_TOKENS, Comparison, compare
from bitlathe.bench.text import read_text
from bitlathe.cli import options, output, request_options
from bitlathe.formats.names import dtype_name
from bitlathe.integrations.source import Source


def _speed(before: float, after: float) -> str:
    return f"{after / before:.2f}x speed"


def _unsaid(before: float, after: float) -> str:
    return ""


# Each figure's label, and how to word its change.
_ROWS: dict[str, tuple[str, Callable[[float, float], str]]] = {
    "bytes": ("size", lambda before, after: f"{after / before:.2f}x size"),
    "decode_tokens_per_second": ("decode, tokens/s", _speed),
    "prefill_tokens_per_second": ("prefill, tokens/s", _speed),
    "forward_ms": ("forward pass, ms", lambda before, after: _speed(after, before)),
    "perplexity": ("perplexity", lambda before, after: f"{after / before - 1:+.1%}"),
    "kl": ("KL from float", _unsaid),
    "top1": ("top-1 agreement", _unsaid),
    "cosine": ("output cosine", _unsaid),
    "error": ("output error", _unsaid),
}


def run(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="The float model: a hub name or a folder.")
    ],
    saved: Annotated[
        str | None,
        typer.Argument(
            metavar="QUANTIZED", help="Its saved quantized form. Without it, MODEL is quantized."
        ),
    ] = None,
    *,
    request: request_options.Refined,
    text: options.Text = None,
    tokens: options.Tokens = DEFAULT_TOKENS,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw each layer's error, as .png, .svg or .pdf."),
    ] = None,
    threads: options.Threads = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Compare a model with its quantized form: size, speed and error."""
    if plot:
        plots.require_drawable(plot)
    sample = read_text(text, tokens) if text else None
    source = Source.find(model, trust_remote_code)
    source.require_float()
    checkpoint = None if saved is None else Source.find(saved, trust_remote_code)
    if checkpoint is not None:
        if not checkpoint.is_checkpoint:
            raise ValueError(f"{saved} was not quantized by bitlathe")
        request.require_no_options(checkpoint)

    original = request.load(source)
    quantized = request.load(checkpoint).model if checkpoint else request.apply(original.twin())
    with output.step("Comparing"):
        comparison = compare(original, quantized, sample, tokens)
    if plot:
        with output.step(f"Drawing {plot}"):
            plots.draw_layer_errors(plots.layer_errors(original, quantized, sample), plot)

    if as_json:
        facts = {"saved": saved} if checkpoint else {"scheme": request.label}
        output.show_json({"model": model, **facts, "sample": comparison.sample, **comparison.sides})
    else:
        show_comparison(
            comparison, dtype_name(request.dtype), "quantized" if checkpoint else request.label
        )


def show_comparison(comparison: Comparison, float_name: str, quantized_name: str) -> None:
    table = output.table("", float_name, quantized_name, "change")
    for name, before in comparison.sides["float"].items():
        after = comparison.sides["quantized"][name]
        label, change = _ROWS[name]
        cells = (output.figure(name, value) for value in (before, after))
        table.add_row(label, *cells, change(before, after))
    output.show("")
    output.show(table)
    if comparison.sample:
        output.show(f"Measured on {comparison.sample}.")
