"""`bitlathe bench`"""

from dataclasses import asdict
from typing import Annotated

import typer

from bitlathe.bench import machine, suites
from bitlathe.bench.formatting import figure, number
from bitlathe.bench.results import Result
from bitlathe.cli import options, output
from bitlathe.formats.names import look_up
from bitlathe.integrations.extras import MissingExtra


def run(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="SUITE", help=f"{', '.join(suites.names())}; all by default."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="A hub name or folder, in place of the suite's own model."
        ),
    ] = None,
    patience: Annotated[
        float,
        typer.Option(min=0, max=100, metavar="FACTOR", help="Measure this many times longer."),
    ] = 1.0,
    peer: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help=f"In `compiled`, race only these: {', '.join(suites.PEERS)}. Repeatable.",
        ),
    ] = None,
    device: Annotated[
        str, typer.Option(metavar="NAME", help="cpu, or cuda to check and time the GPU kernels.")
    ] = "cpu",
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Time bitlathe beside the installed peers."""
    known = {name: name for name in suites.names()}
    usual = look_up("device", device, {"cpu": [n for n in known if n != "gpu"], "cuda": ["gpu"]})
    chosen = [look_up("suite", name, known) for name in names or usual]
    peers = tuple(look_up("peer", name, {n: n for n in suites.PEERS}) for name in peer or ())
    settings = suites.Options(model, patience, output.step, peers or suites.PEERS)
    facts = machine.describe()
    if not as_json:
        output.show("{threads} threads of {processor}, target {target}".format_map(facts))
    measured = []
    for name in chosen:
        try:
            for result in suites.run(name, settings):
                measured.append({"suite": name, **asdict(result)})
                if not as_json:
                    _show(name, result)
        except MissingExtra as reason:
            if names or device != "cpu":
                raise
            output.note(f"skipped the {name} suite: {reason}")
    if as_json:
        output.show_json({"machine": facts, "results": measured})


def _show(suite: str, result: Result) -> None:
    measured = dict.fromkeys(name for entry in result.entries for name in entry.figures)
    figures = [name for name in measured if name != "cosine"]  # it is only for scripts that read it
    rated = any(entry.ratio is not None for entry in result.entries)
    table = output.table("", result.unit, *(["ratio"] if rated else []), *figures)
    for entry in result.entries:
        table.add_row(
            entry.name,
            number(entry.value),
            *([f"{entry.ratio:.2f}x"] if rated else []),
            *(figure(n, entry.figures[n]) if n in entry.figures else "" for n in figures),
        )
    output.show(f"\n{suite}: {result.work}")
    if result.entries:
        output.show(table)
    for peer, reason in result.skipped.items():
        output.show(f"skipped {peer}: {reason}")
