"""Memory on huge pages, where the system offers them.

Streaming weights through pages of 4 KiB misses the TLB, and stops the prefetcher, every 64 lines.
"""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20


def zeroed_bytes(size: int) -> Tensor:
    """A CPU tensor of uint8. Only whole huge pages within it are asked for, so none is wasted."""
    if size < HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.zeros(size, dtype=torch.uint8, device="cpu")
    memory = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    start = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % HUGE_PAGE
    with suppress(OSError):  # the kernel was built without them
        memory.madvise(mmap.MADV_HUGEPAGE, start, size - size % HUGE_PAGE)
    return torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=start)
