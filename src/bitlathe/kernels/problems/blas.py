"""What BLAS kernels are asked, and how they are called.

Callers have validated everything. Operands share their leading (batch) axes and their device, the
output is not empty, and what is written overlaps nothing else.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitlathe.kernels.problems.blas_types import SIGNATURES, Row

ROTM_IDENTITY = -2  # the flag of a modified rotation that changes nothing


@dataclass(frozen=True)
class BlasProblem:
    routine: str
    types: Row
    device: str
    backwards: bool = False  # whether an operand has a negative stride
    only_torch: str | None = None  # why torch's operators must do the work, if they must

    def __getitem__(self, slot: str) -> torch.dtype:
        return self.types[SIGNATURES[self.routine].slots.index(slot)]

    def __str__(self) -> str:
        return f"{SIGNATURES[self.routine].describe(self.types)}, on {self.device}"


class Strided(NamedTuple):
    """An operand: `tensor`, walked backwards along the axes `flips`, which count from the end.

    Torch has no negative strides; this is how NumPy's reach a kernel without a copy.
    """

    tensor: Tensor
    flips: tuple[int, ...] = ()

    def read(self) -> Tensor:
        return self.tensor.flip(self.flips) if self.flips else self.tensor

    def write(self, values: Tensor) -> None:
        self.tensor.copy_(values.flip(self.flips) if self.flips else values)

    def walk(self) -> tuple[int, list[int]]:
        """Bytes from `data_ptr()` to the first element, and signed strides in elements."""
        tensor = self.tensor
        offset, strides = 0, list(tensor.stride())
        for axis in self.flips:
            offset += (tensor.shape[axis] - 1) * strides[axis] * tensor.itemsize
            strides[axis] = -strides[axis]
        return offset, strides


# (tensors, scalars). A reduction's last tensor is its result, [..., 1]. The last tensor of rotm is
# F64 [..., 5]: the flag and all four entries.
BlasCall = Callable[[Sequence[Tensor], Sequence[Any]], None]
# Prepares a call for any tensors that are laid out like these operands, with today's team.
BlasKernel = Callable[[Sequence[Strided]], BlasCall]
