"""Where a plan's buffers are, and the table of sizes and addresses that each call fills in.

Nothing of an argument is kept from one call to the next: weights are arguments like any other.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor

from bitlathe.compat.torch import alias
from bitlathe.graph.arena import Arena, place
from bitlathe.graph.sizes import Size, size_of
from bitlathe.graph.views import COUNTER, FAULT, Buffer, View
from bitlathe.kernels.steps import Code, Scratch, Slot, address_of

# Entries of the table. Its sizes count back from its end.
ZERO, ARENA, SCRATCH, FIRST_BUFFER = range(4)


@dataclass(slots=True)
class Frame:
    """One call of a plan."""

    threads: int
    arena_size: int
    table: np.ndarray[Any, Any]
    tensors: list[Any]  # for each entry of a buffer outside the arena, a tensor that starts there
    geometries: Sequence[Any]  # the shape, strides and offset of views, and other sizes
    arena: Arena = field(init=False)

    def hold(self, entry: int, tensor: Tensor) -> None:
        self.tensors[entry] = tensor
        self.table[entry] = tensor.data_ptr()


Fetcher = Callable[[Frame], Any]


class Memory:
    def __init__(self, outside: Sequence[Buffer], uses: Sequence[Sequence[Buffer]]) -> None:
        """`uses` has the buffers of each step. Those not `outside` go in the arena."""
        self._entries = {buffer: entry for entry, buffer in enumerate(outside, FIRST_BUFFER)}
        placed = {*outside, COUNTER, FAULT.buffer}
        inside = [dict.fromkeys(b for b in buffers if b not in placed) for buffers in uses]
        self._offsets, self.arena_size = place(inside)
        self._offsets[FAULT.buffer] = 0
        self.sizes: dict[Size, int] = {}
        self.geometries: dict[Any, int] = {}

    def entry_of(self, buffer: Buffer) -> int:
        return self._entries[buffer]

    def terms(self, slot: Slot) -> tuple[int, int, int]:
        """A constant, and the two entries of the table to add to it."""
        address = ZERO
        if isinstance(slot, Code):
            return address_of(slot), ZERO, ZERO
        if isinstance(slot, Scratch):  # of a size that the arena could not foresee
            return 0, ZERO, SCRATCH
        if isinstance(slot, View) and slot.buffer is COUNTER:
            slot = slot.offset
        elif isinstance(slot, View):
            address = self._entries.get(slot.buffer, ARENA)
            slot = self._start(slot.buffer) + slot.offset * slot.dtype.itemsize
        if not isinstance(slot, sympy.Expr):
            return slot or 0, ZERO, address
        constant, rest = slot.as_coeff_Add()
        return int(constant), ~self.sizes.setdefault(rest, len(self.sizes)), address

    def geometry_of(self, view: View) -> int:
        offset = size_of(self._start(view.buffer) // view.dtype.itemsize + view.offset)
        return self.listed((view.shape, view.strides, offset))

    def fetcher(self, value: Any) -> Fetcher:
        """How to get a traced value as PyTorch knows it."""
        if isinstance(value, View):
            return self._tensor_fetcher(value)
        if isinstance(value, tuple):
            items = [self.fetcher(item) for item in value]
            return lambda frame: [item(frame) for item in items]
        if isinstance(value, sympy.Expr):
            index = self.listed(value)
            return lambda frame: frame.geometries[index]
        return lambda _: value

    def _tensor_fetcher(self, view: View) -> Fetcher:
        entry, index, dtype = self._entries.get(view.buffer), self.geometry_of(view), view.dtype
        if entry is None:
            return lambda frame: alias(frame.arena.typed(dtype), *frame.geometries[index])
        if dtype == view.buffer.dtype and not view.buffer.is_given:
            return lambda frame: alias(frame.tensors[entry], *frame.geometries[index])

        def fetch(frame: Frame) -> Tensor:
            base: Tensor = frame.tensors[entry]
            shape, strides, offset = geometry = frame.geometries[index]
            offset += base.storage_offset() * base.itemsize // dtype.itemsize
            if dtype != base.dtype:
                empty = torch.empty(0, dtype=dtype, device="cpu")
                return empty.set_(base.untyped_storage(), offset, shape, strides)
            if geometry == (base.shape, base.stride(), 0):
                return base
            return base.as_strided(shape, strides, offset)  # a true view counts its versions

        return fetch

    def _start(self, buffer: Buffer) -> Size:
        return 0 if buffer in self._entries else self._offsets[buffer]

    def listed(self, value: Any) -> int:
        """Where each frame's `geometries` will have this size, or these nested sizes."""
        return self.geometries.setdefault(value, len(self.geometries))
