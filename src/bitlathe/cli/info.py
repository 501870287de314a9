"""`bitlathe info`"""

import platform
from collections.abc import Mapping

import bitlathe
from bitlathe.bench import machine
from bitlathe.cli import options, output
from bitlathe.dispatch.isa import target_objection
from bitlathe.jit.settings import cache_folder
from bitlathe.jit.targets import TARGETS

_PACKAGES = ("torch", "llvmlite", "transformers", "diffusers", "onnxruntime")


def run(as_json: options.Json = False) -> None:
    """Show the processor, the usable targets, the cache and versions."""
    facts = {**machine.describe(), "cache": str(cache_folder())}
    objections = {name: target_objection(target) for name, target in TARGETS.items()}
    versions = {
        "bitlathe": bitlathe.__version__,
        "python": platform.python_version(),
        **{package: machine.installed_version(package) for package in _PACKAGES},
    }
    if as_json:
        targets = {name: {"usable": not why, "reason": why} for name, why in objections.items()}
        output.show_json({**facts, "targets": targets, "versions": versions})
        return
    sections: dict[str, Mapping[str, object]] = {
        "Machine": facts,
        "Targets, best first": {
            name: f"not usable: {why}" if why else "usable" for name, why in objections.items()
        },
        "Versions": {name: version or "not installed" for name, version in versions.items()},
    }
    for heading, lines in sections.items():
        output.show(heading)
        for name, value in lines.items():
            output.show(f"  {name:<14}{value}")
