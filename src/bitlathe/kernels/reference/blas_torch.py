"""The routines that torch already does well in its own full-width types.

Reductions are not among them: the bits of torch's depend on the thread count.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from bitlathe.kernels.problems.blas import BlasKernel, BlasProblem


def _gemm(a: Tensor, b: Tensor, c: Tensor, alpha: complex, beta: complex) -> None:
    if c.dim() == 2:
        c.addmm_(a, b, alpha=alpha, beta=beta)
    elif c.dim() == 3:
        c.baddbmm_(a, b, alpha=alpha, beta=beta)
    else:
        for index in range(len(c)):
            _gemm(a[index], b[index], c[index], alpha, beta)


ROUTINES: dict[str, Callable[..., Any]] = {
    "axpy": lambda x, y, alpha: y.add_(x, alpha=alpha),
    "scal": lambda x, alpha: x.mul_(alpha),
    "copy": lambda x, y: y.copy_(x),
    "gemm": _gemm,
}


def build(problem: BlasProblem) -> BlasKernel:
    routine = ROUTINES[problem.routine]
    return lambda _: lambda tensors, scalars: routine(*tensors, *scalars)
