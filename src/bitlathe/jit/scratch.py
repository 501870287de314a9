"""Working memory for kernels. Each Python thread has its own, so calls never share any."""

import threading

import torch
from torch import Tensor

from bitlathe.compat.torch import unobserved
from bitlathe.jit.sizes import CACHE_LINE, round_up

ALIGNMENT = CACHE_LINE
_KEPT_BYTES = 16 << 20  # a larger request is served once and given back


class _Kept(threading.local):
    block: tuple[int, int, Tensor | None] = (0, 0, None)  # size, address, owner


_kept = _Kept()


def aligned(size: int) -> int:
    return round_up(size, ALIGNMENT)


def scratch(size: int) -> tuple[int, int, Tensor | None]:
    """At least `size` aligned bytes, as (size, address, owner). Hold the owner during the call."""
    block = _kept.block
    if size > block[0]:
        owner = unobserved(lambda: torch.empty(size, dtype=torch.uint8, device="cpu"))
        block = (size, owner.data_ptr(), owner)
        if size <= _KEPT_BYTES:
            _kept.block = block
    return block
