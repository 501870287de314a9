"""The kinds of number that a weight's codes can be. `catalog.py` lists them by name.

A *code* is an unsigned bit field, and its *level* is the value that it stands for before scaling.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_TABLE_CELLS = 8192  # a table finds nearest levels through a ruler this fine


@dataclass(frozen=True)
class Number(ABC):
    name: str
    bits: int

    @property
    def top_code(self) -> int:
        return (1 << self.bits) - 1

    @property
    def code_dtype(self) -> torch.dtype:
        """Of unpacked codes."""
        return torch.uint8 if self.bits <= 8 else torch.int32

    @property
    @abstractmethod
    def levels(self) -> NDArray[np.float32]:
        """Every code's level. NaN marks a code that no weight may have."""

    @cached_property
    def ladder(self) -> NDArray[np.float32]:
        """The distinct levels, lowest first."""
        return np.unique(self.levels[~np.isnan(self.levels)])

    @property
    def low(self) -> float:
        return float(self.ladder[0])

    @property
    def high(self) -> float:
        return float(self.ladder[-1])

    @abstractmethod
    def encode(self, values: Tensor) -> Tensor:
        """The codes of the nearest levels to finite float32 values."""

    def decode(self, codes: Tensor) -> Tensor:
        return _take(self.levels, codes)

    def round(self, values: Tensor) -> Tensor:
        """The nearest levels."""
        return self.decode(self.encode(values))


@dataclass(frozen=True)
class Integer(Number):
    signed: bool

    @classmethod
    def of(cls, bits: int, *, signed: bool) -> "Integer":
        return cls(f"{'' if signed else 'u'}int{bits}", bits, signed)

    @property
    def zero_code(self) -> int:
        """Signed codes are stored biased: byte dot products want one unsigned operand."""
        return 1 << (self.bits - 1) if self.signed else 0

    @cached_property
    def levels(self) -> NDArray[np.float32]:
        return np.arange(-self.zero_code, self.top_code - self.zero_code + 1, dtype=np.float32)

    def encode(self, values: Tensor) -> Tensor:
        return self.round(values).add_(self.zero_code).to(self.code_dtype)

    def decode(self, codes: Tensor) -> Tensor:
        return codes.float().sub_(self.zero_code)

    def round(self, values: Tensor) -> Tensor:
        return values.round().clamp_(-self.zero_code, self.top_code - self.zero_code)


@dataclass(frozen=True)
class Float(Number):
    """From the top bit down: any sign, the exponent, the fraction. Exponent 0 is subnormal."""

    exponent: int
    fraction: int
    bias: int
    # The codes that are NaN or infinite. Values saturate, so weights never have them.
    reserved: Literal["none", "top exponent", "top code", "minus zero"] = "none"

    @property
    def signed(self) -> bool:
        return self.bits > self.exponent + self.fraction

    @property
    def magnitude_mask(self) -> int:
        return (1 << self.exponent + self.fraction) - 1

    @property
    def smallest_normal(self) -> float:
        return math.ldexp(1, 1 - self.bias)

    @cached_property
    def levels(self) -> NDArray[np.float32]:
        codes = np.arange(1 << self.bits)
        magnitudes = codes & self.magnitude_mask
        exponents, fractions = np.divmod(magnitudes, 1 << self.fraction)
        significands = fractions / (1 << self.fraction) + (exponents > 0)
        levels = np.ldexp(significands, np.maximum(exponents, 1) - self.bias)
        levels[codes > self.magnitude_mask] *= -1
        reserved = {
            "none": codes < 0,
            "top exponent": exponents == exponents.max(),
            "top code": magnitudes == self.magnitude_mask,
            "minus zero": codes == self.magnitude_mask + 1,
        }
        return np.where(reserved[self.reserved], np.nan, levels).astype(np.float32)

    def encode(self, values: Tensor) -> Tensor:
        levels = self.round(values)
        sizes = levels.abs()
        normal = (sizes.view(torch.int32) >> 23 - self.fraction) - (
            127 - self.bias << self.fraction
        )
        subnormal = sizes.clamp(max=self.smallest_normal) / self.smallest_normal * 2**self.fraction
        codes = torch.where(sizes < self.smallest_normal, subnormal.int(), normal)
        return codes.add_(levels < 0, alpha=self.magnitude_mask + 1).to(self.code_dtype)

    def round(self, values: Tensor) -> Tensor:
        """Ties go to the even fraction."""
        values = values.clamp(self.low, self.high)
        if self.exponent == 8:  # float32 has no room above it for the addition below
            return values.bfloat16().float()
        # Floats near `rounder` are as far apart as the levels near the value, so adding rounds.
        binade = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
        rounder = binade.clamp_(min=self.smallest_normal).mul_(1.5 * 2 ** (23 - self.fraction))
        return values.add_(rounder).sub_(rounder)


@dataclass(frozen=True)
class Table(Number):
    """Any levels at all, in the order of their codes."""

    entries: tuple[float, ...]

    @cached_property
    def levels(self) -> NDArray[np.float32]:
        return np.array(self.entries, dtype=np.float32)

    @cached_property
    def _ruler(self) -> NDArray[np.uint8]:
        """The nearest code to each cell: far quicker than a search for every weight."""
        order = self.levels.argsort()
        borders = (self.levels[order[1:]] + self.levels[order[:-1]]) / 2
        cells = np.linspace(self.low, self.high, _TABLE_CELLS + 1)
        return order[np.searchsorted(borders, cells)].astype(np.uint8)

    def encode(self, values: Tensor) -> Tensor:
        cells = (values - self.low).mul_(_TABLE_CELLS / (self.high - self.low or 1))
        return _take(self._ruler, cells.add_(0.5).clamp_(0, _TABLE_CELLS))


def _take(table: NDArray[np.generic], indices: Tensor) -> Tensor:
    entries = torch.from_numpy(table).to(indices.device)
    return entries.index_select(0, indices.int().flatten()).view(indices.shape)
