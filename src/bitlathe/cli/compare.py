"""`bitlathe compare`"""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from bitlathe.bench import plots
from bitlathe.bench.calibration import CALIBRATION_TOKENS
from bitlathe.bench.comparison import DEFAULT_TOKENS, Comparison, compare
from bitlathe.bench.text import read_text
from bitlathe.cli import fitting, options, output
from bitlathe.cli.recipe import Recipe
from bitlathe.integrations.source import Source
from bitlathe.models.checkpoints.folders import METHOD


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
            metavar="[QUANTIZED]", help="Its saved quantized form. Without it, MODEL is quantized."
        ),
    ] = None,
    scheme: options.Scheme = None,
    matmul: options.Matmul = None,
    group_size: options.GroupSize = None,
    layers: options.Layers = None,
    calibration: fitting.Calibration = None,
    self_calibrate: fitting.SelfCalibrate = False,
    calibration_tokens: fitting.CalibrationTokens = CALIBRATION_TOKENS,
    budget: fitting.Budget = None,
    max_error: fitting.MaxError = None,
    svd_rank: fitting.SvdRank = 0,
    hadamard: fitting.Hadamard = False,
    codebook: fitting.Codebook = False,
    static: fitting.Static = False,
    dtype: options.Dtype = "float32",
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
    recipe = Recipe.parse(scheme, matmul, group_size, layers, dtype).refined(
        fitting.Fitting.parse(calibration, self_calibrate, calibration_tokens, budget, max_error),
        svd_rank=svd_rank,
        hadamard=hadamard,
        codebook=codebook,
        static=static,
    )
    if plot:
        plots.require_drawable(plot)
    sample = read_text(text, tokens) if text else None
    source = Source.find(model, trust_remote_code)
    source.require_float()
    checkpoint = None if saved is None else Source.find(saved, trust_remote_code)
    if checkpoint is not None:
        if checkpoint.quantized_by != METHOD:
            raise ValueError(f"{saved} was not quantized by bitlathe")
        recipe.require_unspoken(checkpoint)

    original = recipe.load(source)
    quantized = recipe.load(checkpoint).model if checkpoint else recipe.apply(original.twin())
    with output.step("Comparing"):
        comparison = compare(original, quantized, sample, tokens)
    if plot:
        with output.step(f"Drawing {plot}"):
            plots.draw_layer_errors(plots.layer_errors(original, quantized, sample), plot)

    if as_json:
        facts = {"saved": saved} if checkpoint else {"scheme": recipe.label}
        output.show_json({"model": model, **facts, "sample": comparison.sample, **comparison.sides})
    else:
        show_comparison(comparison, dtype, "quantized" if checkpoint else recipe.label)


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
