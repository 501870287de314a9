"""Prefetching for loops that read or write memory in bursts.

A processor's own prefetcher runs ahead of a steady stream. It falls behind a loop that takes a few
lines and then computes for a while, as one does that makes several passes over each row.
"""

from bitlathe.jit.sizes import CACHE_LINE
from bitlathe.jit.types import U8
from bitlathe.jit.values import Index, Pointer

_AHEAD = 4096  # bytes


def fetch_ahead(start: Pointer, elements: int, distance: Index = _AHEAD) -> None:
    """Ask for as many elements as start here, `distance` bytes further on."""
    for line in range(0, elements * start.type.size, CACHE_LINE):
        (start.view(U8) + distance + line).prefetch(level=2)
