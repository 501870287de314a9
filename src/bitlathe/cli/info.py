"""`bitlathe info`"""

import platform
from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated

import typer

import bitlathe
from bitlathe.bench import machine
from bitlathe.bench.check import Outcome
from bitlathe.bench.check import check as short_suite
from bitlathe.cli import options, output
from bitlathe.dispatch.isa import target_objection
from bitlathe.jit.quotas import PACKED_WEIGHTS, PLANS
from bitlathe.jit.settings import cache_folder
from bitlathe.jit.targets import TARGETS

_PACKAGES = ("torch", "llvmlite", "transformers", "diffusers", "onnxruntime", "openvino")


_Check = Annotated[
    bool,
    typer.Option("--check", help="Run the short kernel suite on every usable target."),
]


def run(check: _Check = False, as_json: options.Json = False) -> None:
    """Show the processor, its targets, the cache and versions."""
    objections = {name: target_objection(target) for name, target in TARGETS.items()}
    usable = [name for name, why in objections.items() if not why]
    facts = {**machine.describe(), "cache": str(cache_folder())}
    facts |= {"saved plans": str(PLANS), "packed weights": str(PACKED_WEIGHTS)}
    versions = {
        "bitlathe": bitlathe.__version__,
        "python": platform.python_version(),
        **{package: machine.installed_version(package) for package in _PACKAGES},
    }
    if not as_json:
        verdicts = {
            name: f"not usable: {why}" if why else "usable" for name, why in objections.items()
        }
        if usable:
            verdicts[usable[0]] = "usable, and chosen as the best that is"
        _show("Machine", facts)
        _show("Targets, best first", verdicts)
        _show("Versions", {name: found or "not installed" for name, found in versions.items()})

    outcomes: dict[str, list[Outcome]] = {}
    for name in usable if check else ():
        outcomes[name] = list(short_suite(name))
        if not as_json:
            _show(f"Check of {name}", {each.case: _verdict(each) for each in outcomes[name]})
    if as_json:
        targets = {name: {"usable": not why, "reason": why} for name, why in objections.items()}
        checks = {name: list(map(asdict, each)) for name, each in outcomes.items()}
        output.show_json({**facts, "targets": targets, "versions": versions, "checks": checks})
    if not all(outcome.passed for each in outcomes.values() for outcome in each):
        raise typer.Exit(1)


def _verdict(outcome: Outcome) -> str:
    return f"{'passed' if outcome.passed else 'FAILED'}, error {outcome.error:.1e}"


def _show(heading: str, lines: Mapping[str, object]) -> None:
    output.show(heading)
    width = max(map(len, lines)) + 2
    for name, value in lines.items():
        output.show(f"  {name:<{width}}{value}")
