"""SDNQ's storage of codes: native tensor types, or blocks of values packed into words."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe.formats.names import dtype_name
from bitlathe.formats.numbers import Integer, Number


class Field(NamedTuple):
    """`width` bits of a block's value, from bit `low`, lie in one of its words from bit `start`."""

    value: int
    low: int
    word: int
    start: int
    width: int


def fields(bits: int) -> Iterator[Field]:
    """Most widths give each word one whole value, and gather the others from the spare bits."""
    size = 8 if bits < 8 else 16
    spare = size - bits
    if size % bits == 0:
        yield from (Field(i, 0, 0, i * bits, bits) for i in range(size // bits))
        return
    whole = {3: 3, 5: 5, 10: 5, 9: 8, 11: 8, 13: 13}.get(bits) or bits // spare
    yield from (Field(i, 0, i, 0, bits) for i in range(whole))
    if bits == 3:
        yield from (Field(3 + i, 0, i, 3, 3) for i in range(3))
        yield from (Field(6 + i, 0, i, 6, 2) for i in range(2))
        yield from (Field(6 + i, 2, 2, 6 + i, 1) for i in range(2))
    elif bits in (5, 10):
        unit = bits // 5
        yield from (Field(5 + i, 0, i, bits, spare) for i in range(3))
        yield from (Field(5 + i, spare, 3 + i, bits, 2 * unit) for i in range(2))
        yield from (Field(7, (4 - i) * unit, 3 + i, 7 * unit, unit) for i in range(2))
    elif bits == 9:
        yield from (Field(8 + i, 0, i, 9, 7) for i in range(8))
        yield from (Field(8 + i, 7, 8, 2 * i, 2) for i in range(8))
    elif bits == 11:
        yield from (Field(8 + i, 0, i, 11, 5) for i in range(8))
        yield from (Field(8 + i, 5, 8 + i % 3, i // 3 * 6, 6) for i in range(6))
        yield from (Field(14 + i, 5, 8 + i, 12, 4) for i in range(2))
        yield from (Field(14 + i, 9, 10, 12 + 2 * i, 2) for i in range(2))
    elif bits == 13:
        yield from (Field(13 + i % 3, i // 3 * 3, i, 13, 3) for i in range(12))
        yield from (Field(13 + i, 12, 12, 13 + i, 1) for i in range(3))
    else:
        yield from (Field(whole, bits - (i + 1) * spare, i, bits, spare) for i in range(whole))


def is_native(number: Number) -> bool:
    """Whether torch has a tensor type for it. It has names for narrow integers, but no storage."""
    return number.bits in (8, 16) and hasattr(torch, number.name)


def flat_codes(stored: Tensor, number: Number) -> Tensor:
    """The codes in row-major order, as bitlathe holds them."""
    if number.bits == 1 and stored.dtype == torch.int64:
        stored = stored.to(torch.uint8)
    word = "uint8" if number.bits <= 8 else "uint16" if number.bits == 16 else "int16"
    expected = number.name if is_native(number) else word
    if dtype_name(stored.dtype) != expected:
        raise ValueError(f"{number.name} is stored as {expected}, not {dtype_name(stored.dtype)}")
    words = stored.flatten().view(torch.uint8 if number.bits <= 8 else torch.int16)
    words = words if number.bits <= 8 else words.int() & 0xFFFF
    if number.bits in (8, 16):
        return words ^ number.zero_code if isinstance(number, Integer) else words

    layout = list(fields(number.bits))
    length = max(field.word for field in layout) + 1
    if len(words) % length:
        raise ValueError(f"its {len(words)} words are no whole number of {number.name} blocks")
    blocks = words.view(-1, length)
    codes = blocks.new_zeros(len(blocks), max(field.value for field in layout) + 1)
    for value, low, index, start, width in layout:
        codes[:, value] |= (blocks[:, index] >> start & (1 << width) - 1) << low
    return codes.flatten()
