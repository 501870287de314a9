"""`bitlathe quantize`"""

import os
import warnings
from pathlib import Path
from typing import Annotated

import typer

import bitlathe as bl
from bitlathe.bench.comparison import DEFAULT_TOKENS, Comparison, compare
from bitlathe.bench.source import SentenceModules, Source
from bitlathe.bench.text import read_text
from bitlathe.cli import options, output
from bitlathe.cli.compare import show_comparison
from bitlathe.cli.errors import describe
from bitlathe.cli.recipe import Recipe
from bitlathe.models.folders import require_empty


def run(
    model: options.Model,
    folder: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="A new or empty folder to write.")
    ],
    scheme: options.Scheme = None,
    matmul: options.Matmul = None,
    group_size: options.GroupSize = None,
    layers: options.Layers = None,
    dtype: options.Dtype = "float32",
    no_compare: Annotated[
        bool, typer.Option("--no-compare", help="Skip the table of size, speed and error.")
    ] = False,
    text: options.Text = None,
    tokens: options.Tokens = DEFAULT_TOKENS,
    threads: options.Threads = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Quantize a model, save it, and compare it with the original."""
    recipe = Recipe.parse(scheme, matmul, group_size, layers, dtype)
    _require_writable(folder)
    sample = read_text(text, tokens) if text else None
    source = Source.find(model, trust_remote_code)
    source.require_float()

    original = recipe.load(source)
    float_bytes = bl.report(original.model).nbytes
    quantized = recipe.apply(original if no_compare else original.twin())
    with output.step(f"Saving to {folder}"):
        extras = [original.preprocessor, SentenceModules(source)]
        bl.save(quantized, folder, extras=[extra for extra in extras if extra is not None])

    saved_bytes = bl.report(quantized).nbytes
    comparison = Comparison({"float": {"bytes": float_bytes}, "quantized": {"bytes": saved_bytes}})
    if not no_compare:
        try:
            with output.step("Comparing"):
                comparison = compare(original, quantized, sample, tokens)
        except Exception as error:  # a model may need inputs that we cannot make up
            warnings.warn(f"saved, but only sizes are compared: {describe(error)}", stacklevel=1)

    if as_json:
        facts = {"model": model, "output": str(folder), "scheme": recipe.scheme.weights}
        output.show_json({**facts, "sample": comparison.sample, **comparison.sides})
    elif no_compare:
        before, after = output.megabytes(float_bytes), output.megabytes(saved_bytes)
        output.show(f"Wrote {folder}: {after}, from {before} in {dtype}")
    else:
        show_comparison(comparison, dtype, recipe.scheme.weights)


def _require_writable(folder: Path) -> None:
    """Find out now what saving would find out after minutes of work."""
    require_empty(folder)
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"cannot create {folder}: {nearest} is a file")
    if not os.access(nearest, os.W_OK):
        raise PermissionError(f"cannot write {folder}: {nearest} is read-only")
