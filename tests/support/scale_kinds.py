"""A format with each kind of scale that no scheme asks for, but imported weights have."""

import torch

import bitlathe as bl
from bitlathe.formats.canonical import Header
from bitlathe.formats.catalog import number_named
from bitlathe.formats.scale_blocks import ScaleBlock
from bitlathe.formats.weights import POWER_OF_TWO, Coded, WeightFormat


def _format(number, group, offset, dtype=torch.float16, **more):
    return WeightFormat(number_named(number), group, offset, dtype, **more)


SCALE_KINDS = {
    "powers": _format("fp4", 32, False, POWER_OF_TWO),
    "subscales": _format("uint4", 32, True, scale_block=ScaleBlock("subscales", 9, 6)),
    "signed": _format("iq4_nl", 16, False, scale_block=ScaleBlock("subscales", 16, 8, False)),
    "minifloats": _format(
        "fp4", 16, False, torch.float32, scale_block=ScaleBlock("minifloats", 11, 7, False)
    ),
    "permuted": _format(
        "uint4", 64, True, scale_block=ScaleBlock("zero_points", 4, 4), permuted=True
    ),
}


def with_random_numbers(format, shape):
    rows, columns = shape
    records = rows, format.records(columns)
    if block := format.scale_block:
        integers = torch.randint(1 << block.bits, (*records, block.groups, block.integers))
        count = (block.slots - block.first_float) * 2 // block.float_bytes
        floats = torch.randn(*records, count).to(format.scale_dtype)
        scaling = block.pack(integers - block.bias, floats)
    else:
        scaling = torch.randint(120, 130, (*records, 1), dtype=torch.uint8)
    codes = torch.randint(1 << format.number.bits, shape, dtype=torch.uint8)
    extras = {"permutation": torch.randperm(columns).int()} if format.permuted else {}
    header = Header(
        shape, torch.float32, bl.Scheme(format.number.name, matmul="int8_grouped"), format
    )
    return bl.QWeight._from_coded(header, Coded(format, codes, scaling, extras))
