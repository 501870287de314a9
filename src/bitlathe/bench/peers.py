"""Other people's quantizers. Each takes a float module and returns something to call like it."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn


class Unavailable(Exception):
    """A peer cannot run here. The message says why."""


def recruit(makers: Mapping[str, Callable[[], Any]]) -> tuple[dict[str, Any], dict[str, str]]:
    """The contenders that could be made, and why each of the others could not."""
    made, skipped = {}, {}
    for name, make in makers.items():
        try:
            made[name] = make()
        except Unavailable as reason:
            skipped[name] = str(reason)
    return made, skipped


def quantize_dynamic(model: nn.Module) -> Any:
    """A copy of `model` with PyTorch's own int8 Linear layers."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it is deprecated, and says so at length
        try:
            from torch.ao import quantization

            return quantization.quantize_dynamic(model, {nn.Linear}, torch.qint8)
        except (ImportError, RuntimeError) as error:
            raise Unavailable(f"this PyTorch cannot run it: {error}") from error
