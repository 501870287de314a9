"""Level 1 and GEMM in plain PyTorch: any device, any strides, and differentiable."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from bitlathe.kernels.problems.blas import ROTM_IDENTITY, BlasCall, BlasKernel, BlasProblem, Strided
from bitlathe.kernels.problems.blas_types import working_type


def build(problem: BlasProblem) -> BlasKernel:
    routine = _ROUTINES[problem.routine]

    def bind(operands: Sequence[Strided]) -> BlasCall:
        flips = [operand.flips for operand in operands]
        return lambda tensors, scalars: routine(*map(Strided, tensors, flips), *scalars)

    return bind


def _working(x: Strided) -> Tensor:
    return x.read().to(working_type(x.tensor.dtype))


def _wide(x: Strided) -> Tensor:
    return x.read().to(torch.complex128 if x.tensor.is_complex() else torch.float64)


def _parts(x: Tensor) -> Tensor:
    """[..., 2] for complex numbers, [..., 1] for reals."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x[..., None]


def _times(scalar: complex, x: Tensor) -> Tensor:
    """A real scalar scales both parts, where torch would multiply one of them by 0j."""
    if x.is_complex() and not isinstance(scalar, complex):
        return torch.complex(scalar * x.real, scalar * x.imag)
    return x * scalar


def _products(x: Tensor, y: Tensor) -> Tensor:
    """By parts, since torch rounds complex products differently at the end of a thread's share."""
    if not x.is_complex():
        return x * y
    return torch.complex(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)


def _sum(terms: Tensor) -> Tensor:
    """By halves, since the order in which `torch.sum` adds depends on the thread count."""
    while terms.shape[-1] != 1:
        half = max(-(-terms.shape[-1] // 2), 1)
        terms = pad(terms, (0, 2 * half - terms.shape[-1]))
        terms = terms[..., :half] + terms[..., half:]
    return terms


def _axpy(x: Strided, y: Strided, alpha: complex) -> None:
    y.write(_times(alpha, _working(x)) + _working(y))


def _scal(x: Strided, alpha: complex) -> None:
    x.write(_times(alpha, _working(x)))


def _copy(x: Strided, y: Strided) -> None:
    y.write(x.read().clone())


def _swap(x: Strided, y: Strided) -> None:
    old_x, old_y = x.read().clone(), y.read().clone()
    x.write(old_y)
    y.write(old_x)


def _rot(x: Strided, y: Strided, c: complex, s: complex) -> None:
    old_x, old_y = _working(x), _working(y)
    new_x = _times(c.real, old_x) + _times(s, old_y)
    y.write(_times(c.real, old_y) - _times(s.conjugate(), old_x))
    x.write(new_x)


def _rotm(x: Strided, y: Strided, param: Strided) -> None:
    old_x, old_y = _working(x).clone(), _working(y).clone()
    flag, h11, h21, h12, h22 = param.read().to(old_x.dtype).split(1, dim=-1)
    x.write(torch.where(flag == ROTM_IDENTITY, old_x, h11 * old_x + h12 * old_y))
    y.write(torch.where(flag == ROTM_IDENTITY, old_y, h21 * old_x + h22 * old_y))


def _dot(x: Strided, y: Strided, result: Strided) -> None:
    result.write(_sum(_products(_wide(x), _wide(y))))


def _dotc(x: Strided, y: Strided, result: Strided) -> None:
    result.write(_sum(_products(_wide(x).conj(), _wide(y))))


def _nrm2(x: Strided, result: Strided) -> None:
    parts = _parts(_wide(x)).flatten(-2)
    largest = pad(parts.detach().abs(), (0, 1)).amax(-1, keepdim=True)
    scale = torch.where(largest.isfinite() & (largest > 0), largest, 1.0)
    result.write(_sum((parts / scale).square()).sqrt() * scale)


def _asum(x: Strided, result: Strided) -> None:
    result.write(_sum(_parts(_wide(x)).abs().sum(-1)))


def _first_best(x: Strided, result: Strided, sign: int) -> None:
    scores = sign * _parts(_working(x)).abs().sum(-1)
    best = scores.masked_fill(scores.isnan(), -torch.inf).argmax(-1, keepdim=True)
    result.write(best.masked_fill(scores[..., :1].isnan(), 0))


def _gemm(a: Strided, b: Strided, c: Strided, alpha: complex, beta: complex) -> None:
    if c.tensor.dtype == torch.int32:  # F64 holds these sums exactly, and multiplies everywhere
        product = (_wide(a) @ _wide(b)).long()
    else:
        with torch.autocast(c.tensor.device.type, enabled=False):
            product = _working(a) @ _working(b)
    result = _times(alpha, product)
    c.write(result + _times(beta, c.read().to(result.dtype)) if beta else result)


_ROUTINES: dict[str, Callable[..., Any]] = {
    "axpy": _axpy,
    "scal": _scal,
    "copy": _copy,
    "swap": _swap,
    "rot": _rot,
    "rotm": _rotm,
    "dot": _dot,
    "dotc": _dotc,
    "nrm2": _nrm2,
    "asum": _asum,
    "iamax": lambda x, result: _first_best(x, result, 1),
    "iamin": lambda x, result: _first_best(x, result, -1),
    "gemm": _gemm,
}
