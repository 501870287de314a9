"""Whether Triton kernels may run, and on which generations of NVIDIA card."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Protocol

import torch

from bitlathe.dispatch.isa import REFERENCE, limits

CUDA = "cuda"
Capability = tuple[int, int]
AMPERE, ADA, HOPPER = (8, 0), (8, 9), (9, 0)


class Placed(Protocol):
    @property
    def device(self) -> str: ...


def capability() -> Capability | None:
    """The lowest among the visible NVIDIA cards, so that one choice holds for all of them."""
    cards = range(0 if torch.version.hip else torch.cuda.device_count())
    return min(map(torch.cuda.get_device_capability, cards), default=None)


@dataclass(frozen=True)
class OnCuda:
    """The tensors are on a card of at least this compute capability, and Triton is at hand."""

    least: Capability = AMPERE

    def objection(self, problem: Placed, /) -> str | None:
        for source, name in limits():
            if name == REFERENCE:
                return f"{source} allows nothing above {name}"
        if problem.device != CUDA:
            return f"device is {problem.device}; needs {CUDA}"
        if find_spec("triton") is None:
            return "Triton is not installed; the 'gpu' extra adds it"
        found = capability()
        if found is None:
            return "needs an NVIDIA card"
        if found < self.least:
            return f"compute capability is {_dotted(found)}; needs {_dotted(self.least)} or more"
        return None


def _dotted(capability: Capability) -> str:
    return "{}.{}".format(*capability)
