"""What the elementwise kernels are asked, and how they are called.

Callers have validated everything: the inputs broadcast to the output, which is contiguous and not
empty, and all are on one device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe.formats.names import dtype_name
from bitlathe.formats.qtypes import CodeType, Grid
from bitlathe.kernels.formulas import FORMULAS, PREDICATES, Formula, operand_count

Element = CodeType | torch.dtype
Shape = tuple[int, ...]


@dataclass(frozen=True)
class ElementwiseProblem:
    mode: str
    input: Element
    output: Element
    device: str
    size: int  # a power of two, at most the number of outputs

    @property
    def formula(self) -> Formula:
        return (PREDICATES if self.output == torch.bool else FORMULAS)[self.mode]

    @property
    def operands(self) -> int:
        return operand_count(self.formula)

    def __str__(self) -> str:
        types = f"{dtype_name(self.input)} to {dtype_name(self.output)}"
        return f"{self.mode} of {types}, {self.size:,} or more elements, on {self.device}"


class Array(NamedTuple):
    """An operand or a result. Packed codes are contiguous; anything else may be strided."""

    stored: Tensor
    shape: Shape
    grid: Grid | None = None  # None for a plain tensor


class Layout(NamedTuple):
    shape: Shape
    strides: Shape  # of what is stored


ElementwiseCall = Callable[[Sequence[Array], Array], None]  # (inputs, output)
ElementwiseKernel = Callable[[Sequence[Layout], Shape], ElementwiseCall]  # likewise
