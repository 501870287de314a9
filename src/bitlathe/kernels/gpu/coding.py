"""A weight's format as constants, against which the kernels are compiled."""

import math
from dataclasses import dataclass
from functools import cache

import torch
import triton.language as tl

from bitlathe.formats.codebook import step_bits
from bitlathe.formats.numbers import Float, Integer, Table
from bitlathe.formats.panels import BLOCK, planes
from bitlathe.formats.routes import Route
from bitlathe.formats.weights import WeightFormat

TYPE_OF = {
    torch.int8: tl.int8,
    torch.uint8: tl.uint8,
    torch.int16: tl.int16,
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
}


@dataclass(frozen=True, eq=False)
class Coding:
    """Triton keys its cache on disk by this object's text, so the fields are plain values."""

    operand: tl.dtype  # what a tile is decoded to
    scaled: bool  # whether scales and offsets go into the tile, or are left for the sums
    blocks: int  # of a row
    bits: int
    plane_lows: tuple[int, ...]
    plane_widths: tuple[int, ...]
    scale_type: tl.dtype  # uint8 for a power of two
    part_type: tl.dtype
    offset: bool
    parts: int
    records: int  # of a row
    group: int
    run: int  # columns of a block that are sure to share a scale
    unit: float  # levels are rounded to multiples of this, unless it is 0
    kind: str  # how a code gives its level: "integer", "float", "table", "matrix" or "group"
    zero_code: int = 0
    fraction: int = 0
    magnitude_bits: int = 0
    rebias: float = 0.0  # from a float32 with a code's exponent field to the code's level
    verbatim: bool = False  # the codes are the operand's own bits
    entries: tuple[float, ...] = ()
    step_bits: int = 0
    # These describe any scale block.
    block_kind: str = ""
    block_groups: int = 1
    integer_bits: int = 0
    field_bits: int = 0
    bias: int = 0
    first_float: int = 0


@cache
def coding_of(
    format: WeightFormat, blocks: int, operand: torch.dtype, scaled: bool, route: Route | None
) -> Coding:
    number, columns = format.grid, blocks * BLOCK
    integer_range = route and format.range_for(route)
    levels: dict[str, object]
    if format.codebook:
        levels = {"kind": format.codebook, "step_bits": step_bits(number.bits)}
    elif isinstance(number, Integer):
        levels = {"kind": "integer", "zero_code": number.zero_code}
    elif isinstance(number, Float):
        levels = {
            "kind": "float",
            "fraction": number.fraction,
            "magnitude_bits": number.exponent + number.fraction,
            "rebias": 2.0 ** (127 - number.bias),
            "verbatim": not scaled and getattr(torch, number.name, None) == operand,
        }
    else:
        assert isinstance(number, Table)
        levels = {"kind": "table", "entries": number.entries}
    if block := format.scale_block:
        levels |= {"block_kind": block.kind, "block_groups": block.groups, "bias": block.bias}
        levels |= {"integer_bits": block.bits, "field_bits": block.field_bits}
        levels |= {"first_float": block.first_float}
    return Coding(
        TYPE_OF[operand],
        scaled,
        blocks,
        number.bits,
        tuple(plane.low for plane in planes(number.bits)),
        tuple(plane.width for plane in planes(number.bits)),
        TYPE_OF[format.scale_dtype if block else format.part_dtype],
        TYPE_OF[format.part_dtype],
        format.offset,
        format.parts,
        format.records(columns),
        format.group or columns,
        math.gcd(format.group or BLOCK, BLOCK),
        integer_range.unit if integer_range and not integer_range.exact else 0.0,
        **levels,  # type: ignore[arg-type]
    )
