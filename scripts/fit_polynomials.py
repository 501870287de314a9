"""Fit the polynomials of `bitlathe.jit.math` and print their coefficients, lowest power first."""

from collections.abc import Callable
from dataclasses import dataclass
from math import log, pi, sqrt

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Fit:
    """Minimize the largest `weight * |polynomial - function|`; no weight means relative error."""

    function: Callable[[Tensor], Tensor]
    low: float
    high: float
    terms: int
    weight: Callable[[Tensor], Tensor] | None = None
    precision: type = np.float32


def inverse_erf_ratio(w: Tensor) -> Tensor:
    """erfinv(x) / x, where w = -log(1 - x**2)."""
    x = (-(-w).expm1()).sqrt()
    return -torch.special.ndtri((-w).exp() / (1 + x) / 2) / sqrt(2) / x


def odd_tail(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """P, where function(x) = x + x**3 * P(x**2)."""
    return lambda z: (function(z.sqrt()) / z.sqrt() - 1) / z


FITS = {
    "EXPM1": Fit(lambda r: (r.expm1() - r) / r**2, -0.3467, 0.3467, 5, torch.abs),
    "EXP2": Fit(lambda r: (r * log(2)).expm1() / r, -0.5, 0.5, 8, torch.abs, np.float64),
    **{
        f"EXP2_TO_{bits}_BITS": Fit(
            lambda r: (r * log(2)).expm1() / r, -0.5, 0.5, terms, lambda r: r.abs() / r.exp2()
        )
        for bits, terms in ((18, 4), (23, 5))
    },
    "LOG1P": Fit(lambda f: (f.log1p() - f) / f**2, sqrt(0.5) - 1, sqrt(2) - 1, 9, torch.abs),
    "LOG2": Fit(
        lambda z: 2 / log(2) * z.sqrt().atanh() / z.sqrt(), 0, 0.0295, 6, precision=np.float64
    ),
    "SIN": Fit(odd_tail(torch.sin), 0, 0.62, 3, torch.abs),
    "COS": Fit(lambda z: (z.sqrt().cos() - 1) / z, 0, 0.62, 4, torch.abs),
    "ASIN": Fit(odd_tail(torch.asin), 0, 0.25, 5, torch.abs),
    "ATAN": Fit(odd_tail(torch.atan), 0, 1, 8, torch.abs),
    "ERF": Fit(lambda x: x.erfc().log() / x + 1, 0, 4, 8, lambda x: x * x.erfc() / x.erf()),
    "NORMAL_TAIL": Fit(
        lambda x: (torch.special.log_ndtr(-x) / log(2) + 1) / x,
        *(0, 6, 6),
        lambda x: x * x.clamp(min=1) * torch.special.ndtr(-x) * log(2),
    ),
    "ERFC": Fit(
        lambda t: torch.special.erfcx(2 / t - 2) / t, 2 / 12.1, 1, 11, precision=np.float64
    ),
    "ERFINV_CENTRE": Fit(lambda u: inverse_erf_ratio(u + 2), -2, 2, 9),
    "ERFINV_TAIL": Fit(
        lambda u: inverse_erf_ratio((u + 0.25) ** -2) * (u + 0.25), -0.153, 0.25, 13
    ),
}


def minimax(basis: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Lawson's method: least squares, with ever more emphasis on the points that fit worst."""
    emphasis = np.ones(len(values))
    for _ in range(100):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(basis * root[:, None], values * root, rcond=1e-18)[0]
        emphasis *= np.abs(basis @ solution - values) + 1e-30
        emphasis /= emphasis.max()
    return solution


def solve(fit: Fit) -> tuple[list[np.floating], float]:
    """Round one coefficient at a time, and let the later ones make up for it."""
    nodes = torch.linspace(0, pi, 402, dtype=torch.float64)[1:-1].cos()
    x = fit.low + (fit.high - fit.low) * (nodes + 1) / 2
    weight = (fit.weight(x) if fit.weight else 1 / fit.function(x)).numpy()
    basis = np.vander(x.numpy(), fit.terms, increasing=True) * weight[:, None]
    remainder, coefficients = fit.function(x).numpy() * weight, []
    for power in range(fit.terms):
        coefficients.append(fit.precision(minimax(basis[:, power:], remainder)[0]))
        remainder = remainder - basis[:, power] * float(coefficients[-1])
    return coefficients, np.abs(remainder).max()


if __name__ == "__main__":
    for name, fit in FITS.items():
        coefficients, error = solve(fit)
        print(f"_{name} = ({', '.join(map(str, coefficients))})  # error {error:.1e}")
