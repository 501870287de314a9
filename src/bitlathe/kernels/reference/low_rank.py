"""A LoRA's products, in float32."""

import torch
from torch import Tensor

from bitlathe.kernels.problems.low_rank import LowRankKernel, LowRankProblem


def build(problem: LowRankProblem) -> LowRankKernel:
    def run(x: Tensor, down: Tensor, up: Tensor, scale: float, out: Tensor) -> Tensor:
        projections = _rows(x) @ down.float().T * scale
        change = (projections @ up.float().T).view(out.shape)
        out.copy_(out + change if problem.accumulates else change)
        return projections

    def correlate(projections: Tensor, x: Tensor, gradient: Tensor) -> None:
        gradient.copy_(projections.T @ _rows(x))

    return LowRankKernel(run, correlate)


def _rows(x: Tensor) -> Tensor:
    return x.view(-1, x.shape[-1]).to(torch.float32)
