"""Rows of codes as little-endian bit streams, each starting on a new byte."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def stream_bytes(columns: int, bits: int) -> int:
    return -(-columns * bits // 8)


def to_stream(codes: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return codes
    columns = codes.shape[-1]
    eights = pad(codes, (0, -columns % 8)).unflatten(-1, (-1, 8))
    stream = codes.new_zeros(*eights.shape[:-1], bits, dtype=torch.uint8)
    for code, byte, start in _overlaps(bits):
        stream[..., byte] |= _shifted(eights[..., code], start).to(torch.uint8)
    return stream.flatten(-2)[..., : stream_bytes(columns, bits)]


def from_stream(stream: Tensor, bits: int, columns: int) -> Tensor:
    if bits == 8:
        return stream
    runs = pad(stream, (0, -stream.shape[-1] % bits)).unflatten(-1, (-1, bits))
    runs = runs.int() if bits > 8 else runs
    eights = runs.new_zeros(*runs.shape[:-1], 8)
    for code, byte, start in _overlaps(bits):
        eights[..., code] |= _shifted(runs[..., byte], -start)
    codes: Tensor = eights.flatten(-2)[..., :columns] & (1 << bits) - 1
    return codes


def _overlaps(bits: int) -> list[tuple[int, int, int]]:
    """Eight codes fill `bits` bytes: each (code, byte, the code's first bit within that byte)."""
    pairs = ((code, byte) for code in range(8) for byte in range(bits))
    places = ((code, byte, code * bits - byte * 8) for code, byte in pairs)
    return [place for place in places if -bits < place[2] < 8]


def _shifted(values: Tensor, left: int) -> Tensor:
    return values << left if left >= 0 else values >> -left
