"""One block of memory for all that a plan keeps between its steps."""

from collections.abc import Collection, Sequence
from functools import lru_cache

import sympy
import torch
from torch import Tensor

from bitlathe.formats.huge_pages import zeroed_bytes
from bitlathe.graph.sizes import Size, product, rounded_up, size_of
from bitlathe.graph.views import Buffer
from bitlathe.jit.scratch import ALIGNMENT

_KEPT_BYTES = 256 << 20  # a larger arena serves one call and is given back


def place(uses: Sequence[Collection[Buffer]]) -> tuple[dict[Buffer, Size], Size]:
    """Each buffer's offset and the arena's size, given the buffers that each step uses.

    A buffer takes the room that was left last, which is the likeliest to be in cache. The arena's
    first line is kept for faults.
    """
    last_use = {buffer: time for time, buffers in enumerate(uses) for buffer in buffers}
    rooms: dict[Buffer, tuple[Size, Size]] = {}  # offset and size
    free: list[tuple[Size, Size]] = []
    end: Size = ALIGNMENT
    for time, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer in rooms:
                continue
            size = rounded_up(product((buffer.elements, buffer.dtype.itemsize)), ALIGNMENT)
            room = next((room for room in reversed(free) if _suits(size, room[1])), None)
            if room is None:
                room, end = (end, size), size_of(end + size)
            else:
                free.remove(room)
            rooms[buffer] = room
        free += [rooms[buffer] for buffer in buffers if last_use[buffer] == time]
    return {buffer: offset for buffer, (offset, _) in rooms.items()}, end


@lru_cache(maxsize=4096)
def _suits(size: Size, room: Size) -> bool:
    """It surely fits, and fills a fair part. Term by term, that takes no algebra to see."""
    sizes, rooms = (sympy.sympify(x).as_coefficients_dict() for x in (size, room))
    return sizes.keys() == rooms.keys() and all(
        sizes[term] == rooms[term]
        or (term.is_nonnegative and sizes[term] <= rooms[term] <= 4 * sizes[term])
        for term in sizes
    )


class Arena:
    def __init__(self, size: int) -> None:
        with torch.inference_mode(False):  # it must serve inside that mode and outside
            self._bytes = zeroed_bytes(rounded_up(size, ALIGNMENT))
            self.fault = self._bytes[:ALIGNMENT].view(torch.int64).numpy()
        self.size, self.address = size, self._bytes.data_ptr()
        self._typed: dict[torch.dtype, Tensor] = {}

    def typed(self, dtype: torch.dtype) -> Tensor:
        if dtype not in self._typed:
            with torch.inference_mode(False):
                self._typed[dtype] = self._bytes.view(dtype)
        return self._typed[dtype]


_idle: list[Arena] = []  # shared by all plans; a running call has its arena to itself


def borrow(size: int) -> Arena:
    try:
        arena = _idle.pop()
    except IndexError:
        return Arena(size)
    return arena if arena.size >= size else Arena(size + size // 8)


def give_back(arena: Arena) -> None:
    if arena.size <= _KEPT_BYTES:
        _idle.append(arena)
