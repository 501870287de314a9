"""Memory for results that grow a little with each call, as transformers' KV caches do.

Each is larger than any block that malloc has to spare, so it would get fresh pages every time, and
touching those takes longer than all the rest of a decoding step. So a result's memory has room to
grow, and once its last tensor is gone it serves the same result of a later call.
"""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from bitlathe.formats.huge_pages import zeroed_bytes

_LEAST_BYTES = 64 << 10  # malloc recycles smaller blocks well enough


class _Spares(dict[int, Tensor]):
    """An idle block for each result. Only live results hold this, so it goes with the last."""


class Recycler:
    def __init__(self) -> None:
        self._spares: Callable[[], _Spares | None] = lambda: None

    def allocate(self, number: int, elements: int, dtype: torch.dtype) -> Tensor:
        if (size := elements * dtype.itemsize) < _LEAST_BYTES:
            return torch.empty(elements, dtype=dtype, device="cpu")
        if (spares := self._spares()) is None:
            self._spares = weakref.ref(spares := _Spares())
        block = spares.pop(number, None)
        if block is None or not size <= len(block) <= 2 * size:
            block = zeroed_bytes(size + size // 4)
        loan = block.numpy()  # the result's storage keeps it alive
        weakref.finalize(loan, spares.__setitem__, number, block)
        return torch.frombuffer(loan, dtype=dtype, count=elements)
