"""`bitlathe compare`"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from bitlathe.bench import advice, plots
from bitlathe.bench.comparison import Comparison, measure, table
from bitlathe.bench.data import DEFAULT_TOKENS, Data, Texts, comparison_batches, read_data
from bitlathe.bench.samples import Inputs
from bitlathe.bench.text import read_text
from bitlathe.cli import options, output, request_options
from bitlathe.cli.request import Request
from bitlathe.formats.names import dtype_name
from bitlathe.integrations.pretrained import Pretrained
from bitlathe.integrations.source import Source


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
    data: options.DataPath = None,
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
    sample = read_sample(data, text, tokens, request)
    source = Source.find(model, trust_remote_code)
    source.require_float()
    checkpoint = None if saved is None else Source.find(saved, trust_remote_code)
    if checkpoint is not None:
        if not checkpoint.is_checkpoint:
            raise ValueError(f"{saved} was not quantized by bitlathe")
        request.require_no_options(checkpoint)

    original = request.load(source)
    batches, origin = comparison_batches(original, sample, tokens)
    quantized = request.load(checkpoint).model if checkpoint else request.apply(original.twin())
    with output.step("Comparing"):
        comparison = compare(original, quantized, batches, origin, request)
    if plot:
        with output.step(f"Drawing {plot}"):
            plots.draw_layer_errors(plots.layer_errors(original, quantized, batches[0]), plot)

    if as_json:
        facts = {"saved": saved} if checkpoint else {"scheme": request.label}
        output.show_json({"model": model, **facts, **comparison})
    else:
        label = "quantized" if checkpoint else request.label
        output.show(f"\n{table(comparison, dtype_name(request.dtype), label)}")


def read_sample(data: Path | None, text: Path | None, tokens: int, request: Request) -> Data | None:
    if data and text:
        raise ValueError("give --data or --text, not both")
    if text and not text.is_dir():
        return Texts([read_text(text, tokens)], tokens)
    return read_data(path, tokens, request.most_files) if (path := data or text) else None


def compare(
    original: Pretrained, quantized: Any, batches: list[Inputs], origin: str, request: Request
) -> Comparison:
    spelling = advice.COMMAND_LINE
    if request.calibrates:
        spelling = replace(spelling, calibration=None)
    elif original.is_causal:
        spelling = replace(spelling, calibration="--calibration FILE, --self-calibrate")
    return measure(original, quantized, batches, origin, spelling)
