"""What the kernels over quantized weights are asked, and how they are called.

Callers have validated everything: tensors are dense, contiguous, on one device and not empty.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from bitlathe.formats.names import dtype_name
from bitlathe.formats.panels import Panels
from bitlathe.formats.routes import Route
from bitlathe.formats.weights import WeightFormat

MANY_ROWS = 17  # no choice of kernel tells larger row counts apart
ANY_ROWS = MANY_ROWS + 1  # in a plan, where only the call will tell


@dataclass(frozen=True)
class LinearProblem:
    weights: WeightFormat
    route: Route
    dtype: torch.dtype  # of the input, the bias and the output
    device: str
    rows: int  # at most MANY_ROWS, or else ANY_ROWS

    def __str__(self) -> str:
        words = {1: "1 row", MANY_ROWS: "many rows", ANY_ROWS: "any number of rows"}
        rows = words.get(self.rows, f"{self.rows} rows")
        return (
            f"{rows} of {dtype_name(self.dtype)} x {self.weights}, "
            f"route {self.route.name}, on {self.device}"
        )


# (x [..., columns], the weight's buffer, bias, out [..., outputs], rows of x)
LinearCall = Callable[[Tensor, Tensor, Tensor | None, Tensor, int], None]
LinearKernel = Callable[[Panels], LinearCall]


@dataclass(frozen=True)
class GradientProblem:
    """`dy @ weight`. A `LinearKernel` serves it, with `dy` for `x` and no bias."""

    weights: WeightFormat
    dtype: torch.dtype
    device: str
    route: Route | None  # how the gradient may be rounded, if at all; the weights then go to int8

    def __str__(self) -> str:
        gradient = f"{dtype_name(self.dtype)}" + (
            f", route {self.route.name}," if self.route else ""
        )
        return f"{gradient} x the transpose of {self.weights}, on {self.device}"


@dataclass(frozen=True)
class LookupProblem:
    """Decode some rows of a weight: an embedding, or with every row, dequantizing."""

    weights: WeightFormat
    dtype: torch.dtype
    device: str

    def __str__(self) -> str:
        return f"rows of {self.weights} as {dtype_name(self.dtype)}, on {self.device}"


# (layout, the weight's buffer, int64 row numbers in range or None for all, out [..., columns])
LookupKernel = Callable[[Panels, Tensor, Tensor | None, Tensor], None]


@dataclass(frozen=True)
class RepackProblem:
    """Move codes from a checkpoint's rows of bits into panels, which are padded with code 0."""

    bits: int
    device: str

    def __str__(self) -> str:
        return f"codes of {self.bits} bits, on {self.device}"


# (layout, contiguous bytes [..., rows, bytes of a row], the weight's buffer, which is still zeros)
RepackKernel = Callable[[Panels, Tensor, Tensor], None]


@dataclass(frozen=True)
class ChecksumProblem:
    device: str

    def __str__(self) -> str:
        return f"stored bytes, on {self.device}"


ChecksumKernel = Callable[[Tensor], int]  # of flat, contiguous bytes
