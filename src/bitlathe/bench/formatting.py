"""Measurements as text."""

import math

_FORMATS = {"error": ".2%", "kl": ".4f", "perplexity": ".2f", "top1": ".1%"}


def number(value: float) -> str:
    """Three significant digits or more, with no exponent."""
    if isinstance(value, int) or value == 0 or not math.isfinite(value):
        return f"{value:.0f}"
    return f"{value:.{min(max(2 - math.floor(math.log10(abs(value))), 0), 6)}f}"


def figure(name: str, value: float) -> str:
    """A measurement, in the form that suits its name."""
    if name == "bytes":
        return megabytes(value)
    return format(value, _FORMATS[name]) if name in _FORMATS else number(value)


def megabytes(size: float) -> str:
    return f"{number(size / 1e6)} MB"
