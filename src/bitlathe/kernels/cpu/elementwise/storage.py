"""Elements in memory. Reading gives one to a lane, so 4-bit codes become bytes."""

from dataclasses import dataclass

import torch

from bitlathe.formats.qtypes import CodeType
from bitlathe.jit.types import TYPE_OF, U8, U16, Type
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.problems.elementwise import Element


def lane_type(element: Element) -> Type:
    dtype = element.dtype if isinstance(element, CodeType) else element
    return U8 if dtype == torch.bool else TYPE_OF[dtype]


@dataclass(frozen=True)
class Storage:
    """Offsets count elements. A vector of packed codes must start at an even one."""

    start: Pointer  # of the lane type
    is_packed: bool

    def read(self, offset: Value, lanes: int = 1) -> Value:
        if not self.is_packed:
            return (self.start + offset).load(lanes)
        pairs = self.start.view(U8) + (offset >> 1)
        if lanes == 1:
            spread = pairs.load() >> ((offset & 1) * 4).to(U8)
        else:
            words = pairs.load(lanes // 2).to(U16)
            spread = (words | words << 4).view(U8)
        nibbles = spread.view(self.start.type) & 15
        return (nibbles ^ 8) - 8 if nibbles.type.is_signed else nibbles

    def write(self, offset: Value, elements: Value) -> None:
        """Packed codes are written in whole bytes, so two or more at a time."""
        if not self.is_packed:
            (self.start + offset).store(elements)
            return
        words = elements.view(U16)
        (self.start.view(U8) + (offset >> 1)).store((words & 15 | words >> 4 & 0xF0).to(U8))
