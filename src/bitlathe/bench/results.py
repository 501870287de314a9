"""What a measurement yields: contenders side by side, as ratios, with their accuracy."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Unit:
    name: str
    size: float = 1.0  # in seconds, bytes or tokens
    more_is_better: bool = False


MICROSECONDS = Unit("us", 1e-6)
MILLISECONDS = Unit("ms", 1e-3)
SECONDS = Unit("s")
MEGABYTES = Unit("MB", 1e6)
GIGABYTES_PER_SECOND = Unit("GB/s", 1e9, more_is_better=True)
TOKENS_PER_SECOND = Unit("tokens/s", more_is_better=True)

Figures = Mapping[str, float]  # by name, such as {"kl": 0.004}


@dataclass(frozen=True)
class Entry:
    name: str
    value: float
    ratio: float | None  # how many times better than the baseline
    figures: Figures = field(default_factory=dict)


@dataclass(frozen=True)
class Result:
    """One piece of work. The first entry is the baseline; `skipped` says why a peer is absent."""

    work: str
    unit: str
    entries: tuple[Entry, ...]
    skipped: Mapping[str, str] = field(default_factory=dict)


def against_first(
    work: str,
    unit: Unit,
    values: Mapping[str, float],
    figures: Mapping[str, Figures] | None = None,
    skipped: Mapping[str, str] | None = None,
) -> Result:
    """Rate every value against the first. Values are in seconds, bytes or tokens."""
    baseline = next(iter(values.values()))
    entries = tuple(
        Entry(
            name,
            value / unit.size,
            value / baseline if unit.more_is_better else baseline / value,
            (figures or {}).get(name, {}),
        )
        for name, value in values.items()
    )
    return Result(work, unit.name, entries, skipped or {})
