"""GGUF's blocks as codes and scales of ours. Each type is one function of its block's fields.

Most fields hold several *runs* of codes in the same bytes. For example, the 16 bytes of Q4_0 have
weights 0 to 15 in their low nibbles and 16 to 31 in their high ones: two runs of 16.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe.formats.catalog import number_named
from bitlathe.formats.scale_blocks import ScaleBlock
from bitlathe.formats.weights import POWER_OF_TWO, Coded, WeightFormat

FLOAT_TYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F64": torch.float64,
}


def _runs(field: Tensor, bits: int, length: int) -> Tensor:
    """Every `length` bytes hold `8 // bits` runs of that many codes, the lowest bits first."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    runs: Tensor = field.unflatten(-1, (-1, 1, length)) >> shifts
    return runs.bitwise_and_((1 << bits) - 1).flatten(-3)


def _halves(field: Tensor) -> Tensor:
    return field.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _plain(number: str, codes: Tensor, floats: Tensor) -> Coded:
    """A scale, and perhaps an offset, for each block of 32."""
    scaling = _halves(floats)
    format = WeightFormat(number_named(number), 32, scaling.shape[-1] == 2, torch.float16)
    return Coded(format, codes.flatten(-2), scaling)


def _two_level(number: str, codes: Tensor, floats: Tensor, bits: int, *integers: Tensor) -> Coded:
    """A weight is `d * s * level`, less `dmin * m` where there are two floats and two integers."""
    has_offset, groups = len(integers) == 2, integers[0].shape[-1]
    block = ScaleBlock("subscales", groups, bits, has_offset)
    units = _halves(floats)
    units[..., 1:] *= -1
    format = WeightFormat(
        number_named(number),
        codes.shape[-1] // groups,
        has_offset,
        torch.float16,
        scale_block=block,
    )
    return Coded(format, codes.flatten(-2), block.pack(torch.stack(integers, -1).short(), units))


def _five_bits(high: Tensor, low: Tensor) -> Tensor:
    return _runs(low, 4, 16) | _runs(high, 1, 1) << 4


def _six_bit_pairs(field: Tensor) -> tuple[Tensor, Tensor]:
    """Q4_K's and Q5_K's eight `s` and `m`. The last four of each borrow two bits from the first."""
    s, m, nibbles = field.split(4, dim=-1)
    return (
        torch.cat([s & 63, nibbles & 15 | s >> 6 << 4], dim=-1),
        torch.cat([m & 63, nibbles >> 4 | m >> 6 << 4], dim=-1),
    )


def _q2_k(pairs: Tensor, codes: Tensor, floats: Tensor) -> Coded:
    return _two_level("uint2", _runs(codes, 2, 32), floats, 4, pairs & 15, pairs >> 4)


def _q3_k(high: Tensor, low: Tensor, s_low: Tensor, s_high: Tensor, d: Tensor) -> Coded:
    subscales = (_runs(s_low, 4, 8) | _runs(s_high, 2, 4) << 4).short() - 32
    return _two_level("int3", _runs(low, 2, 32) | _runs(high, 1, 32) << 2, d, 6, subscales)


def _q4_k(floats: Tensor, pairs: Tensor, codes: Tensor) -> Coded:
    return _two_level("uint4", _runs(codes, 4, 32), floats, 6, *_six_bit_pairs(pairs))


def _q5_k(floats: Tensor, pairs: Tensor, high: Tensor, low: Tensor) -> Coded:
    codes = _runs(low, 4, 32) | _runs(high, 1, 32) << 4
    return _two_level("uint5", codes, floats, 6, *_six_bit_pairs(pairs))


def _q6_k(low: Tensor, high: Tensor, subscales: Tensor, d: Tensor) -> Coded:
    codes = _runs(low, 4, 64) | _runs(high, 2, 32) << 4
    return _two_level("int6", codes, d, 8, subscales.view(torch.int8))


def _iq4_xs(d: Tensor, s_high: Tensor, s_low: Tensor, codes: Tensor) -> Coded:
    subscales = (_runs(s_low, 4, 1) | _runs(s_high, 2, 1) << 4).short() - 32
    return _two_level("iq4_nl", _runs(codes, 4, 16), d, 6, subscales)


def _mxfp4(exponent: Tensor, codes: Tensor) -> Coded:
    format = WeightFormat(number_named("fp4"), 32, False, POWER_OF_TWO)
    return Coded(format, _runs(codes, 4, 16).flatten(-2), exponent)


class BlockType(NamedTuple):
    fields: tuple[int, ...]  # their sizes in bytes
    read: Callable[..., Coded]


BLOCK_TYPES = {
    "Q4_0": BlockType((2, 16), lambda d, codes: _plain("int4", _runs(codes, 4, 16), d)),
    "Q4_1": BlockType((4, 16), lambda dm, codes: _plain("uint4", _runs(codes, 4, 16), dm)),
    "Q5_0": BlockType((2, 4, 16), lambda d, *codes: _plain("int5", _five_bits(*codes), d)),
    "Q5_1": BlockType((4, 4, 16), lambda dm, *codes: _plain("uint5", _five_bits(*codes), dm)),
    "Q8_0": BlockType((2, 32), lambda d, codes: _plain("int8", codes ^ 0x80, d)),
    "Q2_K": BlockType((16, 64, 4), _q2_k),
    "Q3_K": BlockType((32, 64, 8, 4, 2), _q3_k),
    "Q4_K": BlockType((4, 12, 128), _q4_k),
    "Q5_K": BlockType((4, 12, 32, 128), _q5_k),
    "Q6_K": BlockType((128, 64, 16, 2), _q6_k),
    "IQ4_NL": BlockType((2, 16), lambda d, codes: _plain("iq4_nl", _runs(codes, 4, 16), d)),
    "IQ4_XS": BlockType((2, 2, 4, 128), _iq4_xs),
    "MXFP4": BlockType((1, 16), _mxfp4),
}


def coded_from(type: str, rows: Tensor) -> Coded:
    """`rows` are bytes, with each row's blocks along the last axis."""
    fields, read = BLOCK_TYPES[type]
    return read(*rows.unflatten(-1, (-1, sum(fields))).split(fields, dim=-1))
