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
    """The highest among the visible NVIDIA cards. An older one declines when it is called."""
    cards = range(0 if torch.version.hip else torch.cuda.device_count())
    return max(map(torch.cuda.get_device_capability, cards), default=None)


def capability_of(device: torch.device) -> Capability:
    return torch.cuda.get_device_capability(device)


def is_capturing(device: torch.device) -> bool:
    """Whether work on this device is being recorded into a CUDA graph."""
    return device.type == CUDA and torch.cuda.is_current_stream_capturing()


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
        return "needs an NVIDIA card" if found is None else self._too_old(found)

    def card_objection(self, device: torch.device) -> str | None:
        return self._too_old(capability_of(device))

    def _too_old(self, found: Capability) -> str | None:
        if found < self.least:
            return f"compute capability is {_dotted(found)}; needs {_dotted(self.least)} or more"
        return None


def _dotted(capability: Capability) -> str:
    return "{}.{}".format(*capability)
