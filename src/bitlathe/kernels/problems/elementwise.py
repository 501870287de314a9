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


def is_packed(element: Element) -> bool:
    return isinstance(element, CodeType) and element.is_packed


class Layout(NamedTuple):
    """An input's. Strides count elements, so those of packed codes count nibbles."""

    shape: Shape
    strides: Shape

    def stretched(self, rank: int) -> Shape:
        """Its strides along the axes of the output: 0 where it is broadcast."""
        own = (stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True))
        return (*[0] * (rank - len(self.shape)), *own)


# Of each input and then of the output, with None for a plain tensor. A predicate needs none.
Grids = Sequence[Grid | None]
ElementwiseCall = Callable[[Sequence[Tensor], Tensor, Grids], None]  # inputs and output, as stored
ElementwiseKernel = Callable[[Sequence[Layout], Shape], ElementwiseCall]  # and the output's shape
