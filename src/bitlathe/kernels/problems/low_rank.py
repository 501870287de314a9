"""What the kernels of a LoRA are asked. Tensors are contiguous, on the CPU and not empty."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from bitlathe.formats.names import dtype_name


@dataclass(frozen=True)
class LowRankProblem:
    """The types of the input, of the two factors and of the result: float32 or a half."""

    x: torch.dtype
    factors: torch.dtype
    out: torch.dtype
    accumulates: bool = False  # it adds to what the result holds

    def __str__(self) -> str:
        x, factors, out = map(dtype_name, (self.x, self.factors, self.out))
        return f"{x} x factors of {factors}, {'added to' if self.accumulates else 'as'} {out}"


class LowRankKernel(NamedTuple):
    # (x [..., columns], down [rank, columns], up [outputs, rank], scale, out [..., outputs]) makes
    # `scale * x @ down.T @ up.T`. It returns the projections `scale * x @ down.T` as a float32
    # matrix. The scale is not zero.
    run: Callable[[Tensor, Tensor, Tensor, float, Tensor], Tensor]
    # (projections [rows, rank], x [..., columns], gradient [rank, columns] of any strides) makes
    # `projections.T @ x`, which is the gradient of a factor.
    correlate: Callable[[Tensor, Tensor, Tensor], None]
