"""Building Givens rotations, as Netlib's BLAS defines them. All in F64 or C128, elementwise."""

import torch
from torch import Tensor, where

from bitlathe.kernels.problems.blas import ROTM_IDENTITY

_GAMMA = 4096.0  # rotmg keeps its weights between 1 / _GAMMA**2 and _GAMMA**2


def rotg(a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    """(c, s, r, z)"""
    length = torch.hypot(a.abs(), b.abs())
    if a.is_complex():
        phase = where(a == 0, 1, a.sgn())
        c, s, r, z = (
            a.abs() / length,
            phase * b.conj().sgn() * (b.abs() / length),
            phase * length,
            b,
        )
    else:
        a_leads = a.abs() > b.abs()
        r = length.copysign(where(a_leads, a, b))
        c, s = a / r, b / r
        z = where(a_leads, s, where(c == 0, 1, 1 / c))
    done = b == 0
    return where(done, 1, c), where(done, 0, s), where(done, a, r), where(done, 0, z)


def rotmg(d1: Tensor, d2: Tensor, x1: Tensor, y1: Tensor) -> tuple[Tensor, ...]:
    """(param, d1, d2, x1). The entries of `param` that its flag implies are 0."""
    p1, p2, one = d1 * x1, d2 * y1, torch.ones_like(d1)
    x_leads = (p1 * x1).abs() > (p2 * y1).abs()
    h = where(  # [h11, h21, h12, h22]
        x_leads,
        torch.stack([one, -y1 / x1, p2 / p1, one]),
        torch.stack([p1 / p2, -one, one, x1 / y1]),
    )
    u = h[0] * h[3] - h[1] * h[2]
    state = where(
        x_leads, torch.stack([d1 / u, d2 / u, x1 * u]), torch.stack([d2 / u, d1 / u, y1 * u])
    )
    identity = ~(d1 < 0) & (p2 == 0)
    failed = ~identity & ((d1 < 0) | where(x_leads, u <= 0, p2 * y1 < 0))

    first, second = _rescaling(state[0]), _rescaling(state[1])
    h = h / torch.stack([first, second, first, second])
    state = torch.stack([state[0] * first * first, state[1] * second * second, state[2] / first])
    explicit = failed | (first != 1) | (second != 1)
    implied = ~explicit & torch.stack([x_leads, ~x_leads, ~x_leads, x_leads])

    flag = where(identity, ROTM_IDENTITY, where(explicit, -one, where(x_leads, 0, one)))
    param = torch.cat([flag[None], where(implied | failed | identity, 0, h)]).movedim(0, -1)
    state = where(identity, torch.stack([d1, d2, x1]), where(failed, 0, state))
    return param.contiguous(), *state


def _rescaling(weight: Tensor) -> Tensor:
    """The power of `_GAMMA` whose square brings a finite, nonzero weight into range."""
    factor = torch.ones_like(weight)
    while True:
        size = (weight * factor * factor).abs()
        small, large = (size > 0) & (size <= _GAMMA**-2), size.isfinite() & (size >= _GAMMA**2)
        if not (small | large).any():
            return factor
        factor = where(small, factor * _GAMMA, where(large, factor / _GAMMA, factor))
