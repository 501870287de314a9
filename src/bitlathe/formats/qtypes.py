"""Tensors with one scale and one integer zero point: their code types, and 4-bit storage."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


@dataclass(frozen=True, eq=False)
class CodeType:
    name: str
    bits: int
    dtype: torch.dtype  # of the unpacked codes
    lowest: int
    highest: int  # that rounding gives, so F32 must hold it

    @property
    def is_packed(self) -> bool:
        return self.bits == 4

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Each run of packed codes along the last axis begins on a new byte."""
        return (*shape[:-1], (shape[-1] + 1) // 2) if self.is_packed and shape else shape

    def packed_strides(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """In nibbles, of which a run of odd length ends with an unused one."""
        padded = (*shape[:-1], *(length + length % 2 for length in shape[-1:]))
        return tuple(prod(padded[axis + 1 :]) for axis in range(len(shape)))

    @property
    def stored_dtype(self) -> torch.dtype:
        return torch.uint8 if self.is_packed else self.dtype

    def pack(self, codes: Tensor) -> Tensor:
        """Two 4-bit codes to a byte, the even index in the low nibble. Wider ones stay as is."""
        if not self.is_packed:
            return codes
        nibbles = codes.view(torch.uint8) & 15
        if not codes.ndim:
            return nibbles
        pairs = pad(nibbles, (0, codes.shape[-1] % 2))
        return (pairs[..., 0::2] | pairs[..., 1::2] << 4).contiguous()

    def unpack(self, stored: Tensor, shape: tuple[int, ...]) -> Tensor:
        if not self.is_packed:
            return stored
        pairs = torch.stack((stored << 4, stored), dim=-1).view(self.dtype) >> 4
        return (pairs.flatten(-2)[..., : shape[-1]] if shape else pairs[0]).contiguous()

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return _named, (self.name,)  # rows compare by identity, so a copy is the row itself

    def __repr__(self) -> str:
        return self.name


QINT8 = CodeType("qint8", 8, torch.int8, -128, 127)
QUINT8 = CodeType("quint8", 8, torch.uint8, 0, 255)
QINT32 = CodeType("qint32", 32, torch.int32, -(2**31), 2**31 - 128)
QINT4 = CodeType("qint4", 4, torch.int8, -8, 7)
QUINT4 = CodeType("quint4", 4, torch.uint8, 0, 15)
CODE_TYPES = {row.name: row for row in (QINT8, QUINT8, QINT32, QINT4, QUINT4)}


def _named(name: str) -> CodeType:
    return CODE_TYPES[name]


class Grid(NamedTuple):
    """The values that codes stand for: `(code - zero_point) * scale`, in F32."""

    codes: CodeType
    scale: float  # an F32 value, positive and finite
    zero_point: int = 0
