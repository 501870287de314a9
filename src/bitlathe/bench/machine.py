"""The facts about this machine that a measurement depends on."""

from importlib import metadata

import torch

from bitlathe.dispatch import best_target
from bitlathe.dispatch.isa import REFERENCE
from bitlathe.jit import host


def describe() -> dict[str, str | int]:
    target = best_target()
    return {
        "processor": host.processor_name(),
        "target": target.name if target else REFERENCE,
        "threads": torch.get_num_threads(),
    }


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
