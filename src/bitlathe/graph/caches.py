"""Key and value caches that grow in place.

A cache is `[batch, heads, positions, depth]`, and lies with its positions outermost. A longer one
then has the same strides and starts with the same bytes, so it can share the shorter one's storage.
A mark on the storage lets only its longest cache grow, so no tensor ever sees its values change.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from bitlathe.compat.torch import alias

POSITIONS = 2
POSITIONS_FIRST = (2, 0, 1, 3)

_SPARE_POSITIONS = 256  # memory that is never touched costs nothing


def strides_for(shape: Sequence[int]) -> tuple[int, ...]:
    batch, heads, _, depth = shape
    return heads * depth, depth, batch * heads * depth, 1


def extended(cache: Tensor, positions: int) -> Tensor:
    """A cache of that many positions which starts with this one. The rest is not yet written."""
    strides = strides_for(cache.shape)
    if cache.stride() != strides or claim_room(cache) < positions:
        room = positions + positions // 2 + _SPARE_POSITIONS
        storage = cache.new_empty(room * strides[POSITIONS])
        cache = alias(storage, cache.shape, strides, 0).copy_(cache)
    return release_room(cache, positions)


def claim_room(cache: Tensor) -> int:
    """The positions that `cache` may grow to where it lies. No other may until it is released."""
    storage, start = cache.untyped_storage(), cache.storage_offset()
    # Popping is atomic, so of two threads that continue one cache only one finds the mark.
    if not vars(storage).pop(_mark(cache), False):
        return 0
    return (storage.nbytes() // cache.itemsize - start) // cache.stride(POSITIONS)


def release_room(cache: Tensor, positions: int) -> Tensor:
    """`cache` grown to that many positions, as the longest on its storage."""
    batch, heads, _, depth = cache.shape
    longer: Tensor = alias(cache, (batch, heads, positions, depth), cache.stride(), 0)
    vars(longer.untyped_storage())[_mark(longer)] = True
    return longer


def _mark(cache: Tensor) -> Any:
    end = cache.storage_offset() + cache.size(POSITIONS) * cache.stride(POSITIONS)
    return f"bitlathe {end} {cache.stride()} {cache.dtype}"
