"""`bitlathe quantize`"""

import os
import warnings
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import bitlathe as bl
from bitlathe.bench.comparison import of_sizes, table
from bitlathe.bench.data import DEFAULT_TOKENS, comparison_batches
from bitlathe.bench.formatting import megabytes
from bitlathe.cli import options, output, request_options
from bitlathe.cli.compare import compare, read_sample
from bitlathe.cli.errors import describe
from bitlathe.cli.request import Request
from bitlathe.formats.names import dtype_name
from bitlathe.integrations import pretrained
from bitlathe.integrations.jobs import Job
from bitlathe.integrations.pretrained import Pretrained
from bitlathe.integrations.side_files import SideFiles
from bitlathe.integrations.source import Source
from bitlathe.integrations.workers import Workers, join_workers
from bitlathe.models.checkpoints.deferred import read_rest
from bitlathe.models.checkpoints.staging import require_empty
from bitlathe.models.checkpoints.unfinished import Unfinished


def run(
    model: options.Model,
    folder: Annotated[
        Path,
        typer.Option(
            "--output", "-o", metavar="DIR", help="A new or empty folder, or an unfinished one."
        ),
    ],
    *,
    request: request_options.Refined,
    no_compare: Annotated[
        bool, typer.Option("--no-compare", help="Skip the table of size, speed and error.")
    ] = False,
    data: options.DataPath = None,
    text: options.Text = None,
    tokens: options.Tokens = DEFAULT_TOKENS,
    threads: options.Threads = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Quantize a model, save it, and compare it with the original."""
    _require_writable(folder)
    sample = read_sample(data, text, tokens, request)
    source = Source.find(model, trust_remote_code)
    if source.is_imported:
        _import(source, request, folder, as_json)
        return
    source.require_float()

    with join_workers() as workers:
        write = _stream if request.fits_weights_apart else _write_from_memory
        float_bytes, saved_bytes = write(source, request, folder, workers)
    if not workers.is_leader:
        return

    comparison = of_sizes(float_bytes, saved_bytes)
    if not no_compare:
        try:
            _require_memory(float_bytes + saved_bytes)
            with output.step("Comparing"):
                original, quantized = _load_both(source, request, folder)
                batches, origin = comparison_batches(original, sample, tokens)
                comparison = compare(original, quantized, batches, origin, request)
        except Exception as error:  # a model may need inputs that we cannot make up
            warnings.warn(f"saved, but only sizes are compared: {describe(error)}", stacklevel=1)

    if as_json:
        facts = {"model": model, "output": str(folder), "scheme": request.label}
        output.show_json({**facts, **comparison})
    else:
        dtype = dtype_name(request.dtype)
        if not no_compare:
            output.show(f"\n{table(comparison, dtype, request.label)}")
        before, after = megabytes(float_bytes), megabytes(saved_bytes)
        output.show(f"Wrote {folder}: {after}, from {before} in {dtype}")


def _import(source: Source, request: Request, folder: Path, as_json: bool) -> None:
    """Write another quantizer's checkpoint in our own format, with its weights as they are."""
    subject = request.load_quantized(source)
    output.note(
        f"{source.name} is already quantized, by {source.quantized_by}; keeping its weights"
    )
    with output.step(f"Saving to {folder}"):
        bl.save(subject.model, folder, extras=_extras(subject, source))
    nbytes = bl.report(subject.model).nbytes
    if as_json:
        output.show_json(
            {"model": source.name, "output": str(folder), "quantized": {"bytes": nbytes}}
        )
    else:
        output.show(f"Wrote {folder}: {megabytes(nbytes)}")


def _stream(source: Source, request: Request, folder: Path, workers: Workers) -> tuple[int, int]:
    """Write the checkpoint without ever holding the model. Returns its sizes before and after."""
    step = output.step if workers.is_leader else output.silent_step
    with step(f"Reading {source.name}"):
        subject, files = pretrained.load_deferred(source, request.dtype)
    float_bytes = bl.report(subject.model).nbytes
    extras = _extras(subject, source)
    job = Job(subject.model, request.recipe, source.config, files, extras, bl.__version__)
    with step(f"Quantizing to {request.label} in {folder}", counting="shards") as progress:
        job.run(folder, workers, partial(progress, ""))
    return float_bytes, bl.report(subject.model).nbytes


def _write_from_memory(
    source: Source, request: Request, folder: Path, workers: Workers
) -> tuple[int, int]:
    """As `_stream`, for what has to run or weigh the model. It holds all the quantized weights."""
    if workers.count > 1:
        raise ValueError("calibration, --budget and --max-error need a single process")
    require_empty(folder)
    if request.needs_whole_model:
        subject = request.load(source)
    else:
        with output.step(f"Reading {source.name}"):
            subject, _ = pretrained.load_deferred(source, request.dtype)
    float_bytes = bl.report(subject.model).nbytes
    read_rest(request.apply(subject))
    with output.step(f"Saving to {folder}"):
        bl.save(subject.model, folder, extras=_extras(subject, source))
    return float_bytes, bl.report(subject.model).nbytes


def _extras(subject: Pretrained, source: Source) -> list[Any]:
    return [extra for extra in (subject.preprocessor, SideFiles(source)) if extra is not None]


def _load_both(source: Source, request: Request, folder: Path) -> tuple[Pretrained, Any]:
    with warnings.catch_warnings(action="ignore"):  # they were given when it was first read
        original = pretrained.load(source, request.dtype)
    return original, bl.load(folder, trust_remote_code=source.trust_remote_code)


def _require_memory(nbytes: int) -> None:
    memory = (
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else nbytes
    )
    if nbytes > memory:
        raise OSError(
            f"the two models need {megabytes(nbytes)} of memory, "
            f"and this machine has {megabytes(memory)}"
        )


def _require_writable(folder: Path) -> None:
    """Find out now what saving would find out after minutes of work."""
    if not Unfinished(folder).exists():
        require_empty(folder)
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"cannot create {folder}: {nearest} is a file")
    if not os.access(nearest, os.W_OK):
        raise PermissionError(f"cannot write {folder}: {nearest} is read-only")
