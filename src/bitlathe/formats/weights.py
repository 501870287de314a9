"""What a quantized weight's numbers mean, apart from how they lie in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from bitlathe.formats.codebook import LARGEST_LEVEL, RAMPS, ramp_levels
from bitlathe.formats.integer_range import IntegerRange, range_of
from bitlathe.formats.names import dtype_name
from bitlathe.formats.numbers import Integer, Number
from bitlathe.formats.rotation import Rotation
from bitlathe.formats.routes import Route
from bitlathe.formats.scale_blocks import SLOT, ScaleBlock

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
FACTOR_DTYPES = (torch.float32, torch.bfloat16)
POWER_OF_TWO = torch.float8_e8m0fnu  # the byte e stands for 2**(e - 127)
SCALE_DTYPES = (*FACTOR_DTYPES, torch.float16, POWER_OF_TWO)


class Extra(NamedTuple):
    """An array that some formats keep for each matrix, besides codes and scaling."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class WeightFormat:
    """A weight is `level * scale + offset`, with a scale for each group of a row.

    To that matrix any low-rank term `up.T @ down` is added. Then any rotation is undone, and
    each column is multiplied by its own scale, if it has one. Last, any permutation is undone.
    """

    number: Number
    group: int | None  # columns that share a scale; None for the whole row
    offset: bool
    scale_dtype: torch.dtype  # of the offsets too
    # Learned levels in place of the number's own. A group that has its own has no scale or offset.
    codebook: Literal["matrix", "group"] | None = None
    rotation: Rotation | None = None
    rank: int = 0
    factor_dtype: torch.dtype = torch.bfloat16  # of `up` and `down`
    static: bool = False  # whether calibration has fixed the range of the (rotated) inputs
    bounded: bool = False  # as `bounded.py` describes
    column_scales: bool = False  # the activations are multiplied by them, before any rotation
    scale_block: ScaleBlock | None = None  # in place of floats for each group
    permuted: bool = False  # column j meets input `permutation[j]`, so that groups are contiguous

    def __post_init__(self) -> None:
        block, is_power = self.scale_block, self.scale_dtype == POWER_OF_TWO
        needs_groups = block is not None or is_power
        own = self.offset, self.scale_dtype.itemsize
        suits = block is None or (block.offset, block.float_bytes) == own
        if not suits or (needs_groups and (self.group is None or self.codebook == "group")):
            raise ValueError(f"no weight is {self}")
        if is_power and self.offset:
            raise ValueError("an offset cannot be a power of two")

    @cached_property
    def grid(self) -> Number:
        """What the codes stand for. An offset already places integers, so they count up from it."""
        if self.offset and isinstance(self.number, Integer):
            return Integer.of(self.number.bits, signed=False)
        return self.number

    @cached_property
    def integer_range(self) -> IntegerRange | None:
        if self.codebook is None:
            return range_of(self.grid)
        return (
            IntegerRange(1.0, -LARGEST_LEVEL, LARGEST_LEVEL) if self.codebook == "matrix" else None
        )

    def range_for(self, route: Route) -> IntegerRange | None:
        """The integers that this route multiplies by; None if it takes the levels as they are."""
        integer_range = self.integer_range
        return (
            integer_range
            if integer_range and route.limit and integer_range.suits(route.limit)
            else None
        )

    @property
    def has_integer_codes(self) -> bool:
        """Whether a level is just `code - zero_code`."""
        return isinstance(self.number, Integer) and self.codebook is None

    @property
    def has_bfloat16_codes(self) -> bool:
        """With one scale for each row, so that the route `bf16` takes the codes as they are."""
        return self.number.name == "bfloat16" and self.group is None and not self.offset

    def is_rounded_by(self, route: Route) -> bool:
        return route.in_bfloat16 and not self.has_bfloat16_codes

    @property
    def is_refined(self) -> bool:
        return self.rotation is not None or self.rank > 0 or self.column_scales or self.permuted

    @property
    def shapes_its_inputs(self) -> bool:
        """Whether rounding a row takes numbers from the weight, so no other layer can share it."""
        return self.rank > 0 or self.column_scales or self.permuted or self.static

    @property
    def is_byte_wide(self) -> bool:
        return self.number.bits <= 8

    @property
    def is_plain(self) -> bool:
        """Integers of at most 8 bits, and nothing but their scaling."""
        return self.has_integer_codes and self.is_byte_wide and not self.is_refined

    @property
    def may_be_bounded(self) -> bool:
        is_int8 = self.is_plain and self.number.name == "int8"
        return is_int8 and self.static and self.group is None and not self.offset

    @property
    def zero_code(self) -> int:
        """What lifts the integers to start at zero."""
        return -self.integer_range.low if self.integer_range else 0

    @property
    def parts(self) -> int:
        """Numbers in each record of the scaling."""
        if self.scale_block:
            return self.scale_block.slots
        return 1 << self.number.bits if self.codebook == "group" else 1 + self.offset

    @property
    def part_dtype(self) -> torch.dtype:
        """Of those numbers as they are stored."""
        if self.scale_block:
            return SLOT
        return torch.uint8 if self.scale_dtype == POWER_OF_TWO else self.scale_dtype

    @property
    def record_columns(self) -> int | None:
        """A *record* of the scaling serves one group, or the groups of one scale block."""
        return self.group and self.group * (self.scale_block.groups if self.scale_block else 1)

    def records(self, columns: int) -> int:
        return -(-columns // (self.record_columns or columns))

    def group_scaling(self, records: Tensor) -> Tensor:
        """From `[..., records, parts]` as stored to each group's own numbers, in float32."""
        if self.scale_block:
            return self.scale_block.unpack(records, self.scale_dtype)
        return records.view(self.scale_dtype).float()

    def extras(self, rows: int, columns: int) -> dict[str, Extra]:
        """Those that a matrix of this size has, in the order in which they are stored."""
        extras = {}
        if self.codebook == "matrix":
            extras["ramps"] = Extra((2, RAMPS), torch.int16)
        if self.static:
            extras["input_range"] = Extra((2,), torch.float32)
        if self.rank:
            extras["down"] = Extra((self.rank, columns), self.factor_dtype)
            extras["up"] = Extra((self.rank, rows), self.factor_dtype)
        if self.column_scales:
            extras["column_scales"] = Extra((columns,), torch.bfloat16)
        if self.permuted:
            extras["permutation"] = Extra((columns,), torch.int32)
        return extras

    def __str__(self) -> str:
        span = "per row" if self.group is None else f"in groups of {self.group}"
        wide = self.group is not None and self.scale_dtype == torch.float32
        block = self.scale_block
        refinements = {
            f"{block and block.bits}-bit {block and block.kind.replace('_', ' ')}": block,
            "codebook" if self.codebook == "matrix" else "a codebook each": self.codebook,
            f"Hadamard {self.rotation and self.rotation.run}": self.rotation,
            f"rank {self.rank}": self.rank,
            "column scales": self.column_scales,
            "permuted": self.permuted,
            "static": self.static,
            "bounded": self.bounded,
        }
        return (
            f"{self.number.name} {span}"
            + (" with offsets" if self.offset else "")
            + (f" ({dtype_name(self.scale_dtype)} scales)" if wide else "")
            + "".join(f", {words}" for words, present in refinements.items() if present)
        )


def permuted(x: Tensor, permutation: Tensor) -> Tensor:
    """The inputs in the order of a weight's columns. No index leaves the row, whatever it is."""
    return x.index_select(-1, permutation.clamp(0, x.shape[-1] - 1))


def unpermuted(values: Tensor, permutation: Tensor) -> Tensor:
    """Stored columns `[..., rows, columns]` in the order of the inputs."""
    return values.gather(-1, permutation.argsort()[..., None, :].expand_as(values))


@dataclass(frozen=True)
class Coded:
    """Matrices of codes with their scales, unpacked: what `fit` makes and layouts pack."""

    format: WeightFormat
    codes: Tensor  # the number's code_dtype [..., rows, columns]
    scaling: Tensor  # part_dtype [..., rows, records, parts]; mostly the scale, then any offset
    extras: Mapping[str, Tensor] = field(default_factory=dict)  # each [..., *its shape]

    def values(self) -> Tensor:
        """The weights in float32."""
        values = self.scaled_levels()
        if self.format.rank:
            values += (self.extras["up"].double().mT @ self.extras["down"].double()).float()
        if self.format.rotation:
            values = self.format.rotation.apply(values, inverse=True)
        if self.format.column_scales:
            values *= self.extras["column_scales"][..., None, :]
        if self.format.permuted:
            values = unpermuted(values, self.extras["permutation"])
        return values

    def scaled_levels(self, route: Route | None = None) -> Tensor:
        """What the codes and scaling alone stand for, or what a route takes them for."""
        if route and self.format.is_rounded_by(route):
            return self.scaled_levels().bfloat16().float()
        format, codes, scaling = self.format, self.codes, self.format.group_scaling(self.scaling)
        group_of = torch.arange(codes.shape[-1], device=codes.device) // (format.group or 2**31)
        if format.codebook == "group":
            return scaling.flatten(-2).gather(-1, group_of * format.parts + codes)
        if format.codebook == "matrix":
            table = ramp_levels(self.extras["ramps"], format.number.bits)
            levels = table.gather(-1, codes.flatten(-2).long()).view(codes.shape)
        else:
            levels = format.grid.decode(codes)
        if route and (integer_range := format.range_for(route)) and not integer_range.exact:
            levels = levels.div_(integer_range.unit).round_().mul_(integer_range.unit)
        if format.group is not None:
            scaling = scaling[..., group_of, :]
        values = levels * scaling[..., 0]
        return values + scaling[..., 1] if format.offset else values
