"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter."""

import warnings

import pytest
import torch

from bitlathe.dispatch import cuda
from support import card


@pytest.fixture
def device(checked_device, monkeypatch):
    """Where to put tensors for the Triton kernels to take them, with no self-check between."""
    card.unchecked(monkeypatch)
    return checked_device


@pytest.fixture
def checked_device(monkeypatch):
    triton = pytest.importorskip("triton")
    if not triton.knobs.runtime.interpret:
        if (cuda.capability() or (0, 0)) < cuda.AMPERE:
            pytest.skip("needs a card of compute capability 8.0, or TRITON_INTERPRET=1")
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        yield "cuda"
        return
    from support import interpreter

    interpreter.complete(monkeypatch)
    forget = card.pretend(monkeypatch, cuda.HOPPER, processors=2)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # NumPy's, for NaN
        yield "cpu"
    forget()


@pytest.fixture
def older_card(device, monkeypatch):
    """Call it with a compute capability, no higher than the real card's."""
    from bitlathe.kernels.gpu import tiling
    from bitlathe.kernels.tables.linear import LINEAR

    def become(capability):
        if cuda.capability() < capability:
            pytest.skip("this card is older still")
        monkeypatch.setattr(cuda, "capability", lambda: capability)
        monkeypatch.setattr(LINEAR, "_chosen", {})
        monkeypatch.setattr(tiling, "is_hopper", lambda _: capability == cuda.HOPPER)

    return become
