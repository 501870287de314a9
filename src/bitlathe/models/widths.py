"""Choosing each layer's number of bits, for a size budget or an error threshold."""

import heapq
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn

from bitlathe.formats.catalog import number_named
from bitlathe.formats.numbers import Float
from bitlathe.formats.panels import Panels
from bitlathe.formats.scheme import Scheme
from bitlathe.models import sensitivity
from bitlathe.models.batches import Batch
from bitlathe.models.recipe import Decisions, Recipe, output_heads, pattern_for
from bitlathe.models.sites import Site
from bitlathe.models.wording import trying_to
from bitlathe.nn._weight import Arrangement, QuantizedWeight, quantize_weight

WIDTHS = (2, 3, 4, 5, 6, 8)  # with their groups' scales, 7 bits take the room of 8
_SAMPLE = 1 << 15  # weights, in whole rows, on which a width's error is estimated
_HEADER_BYTES = 512  # what a checkpoint adds to each weight, at most
_ENTRY_BYTES = 160  # and to any other tensor
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


@dataclass(frozen=True)
class Goal:
    budget: int | None = None  # bytes
    max_error: float | None = None

    @classmethod
    def of(cls, budget: float | str | None, max_error: float | None) -> "Goal":
        if budget is not None and max_error is not None:
            raise ValueError("give a budget or max_error, not both")
        fraction = isinstance(max_error, int | float) and 0 < max_error < 1
        if max_error is not None and not fraction:
            raise ValueError(f"max_error is a fraction such as 0.05, not {max_error!r}")
        return cls(None if budget is None else _parse_size(budget), max_error)

    def pursue(
        self, model: nn.Module, recipe: Recipe, choices: Decisions, batches: Sequence[Batch] | None
    ) -> Decisions:
        """`choices`, with new widths for the weights that `layers` does not name."""
        free = [
            site
            for site, choice in choices.items()
            if isinstance(choice, Scheme)
            and pattern_for(site, recipe) is None
            and site.has_floats()
        ]
        if self.budget is not None:
            return choices | _within_budget(
                model, recipe.scheme, choices, free, self.budget, batches
            )
        if self.max_error is not None:
            return choices | {
                site: _within_error(site, recipe.scheme, choices[site], self.max_error)
                for site in free
            }
        return choices


def _parse_size(size: float | str) -> int:
    parts = re.fullmatch(r"(\d+\.?\d*(?:e\+\d+)?) *([kmg]i?)?b?", str(size).strip().lower())
    if parts is None or not 1 <= float(parts[1]) * _UNITS[parts[2] or ""] < math.inf:
        raise ValueError(f"a budget is a number of bytes or a size such as '80MB', not {size!r}")
    return int(float(parts[1]) * _UNITS[parts[2] or ""])


def _bits(scheme: Scheme) -> int:
    return number_named(scheme.weights).bits


def _ladder(scheme: Scheme) -> list[Scheme]:
    """The scheme at each width, narrowest first, with numbers of its own family."""
    number = number_named(scheme.weights)
    family = ("u" if number.low >= 0 else "") + ("fp" if isinstance(number, Float) else "int")
    return [
        scheme if bits == number.bits else replace(scheme, weights=f"{family}{bits}")
        for bits in WIDTHS
    ]


def _error(site: Site, scheme: Scheme, *, sampled: bool) -> float:
    """Relative, and without calibration."""
    value, arrangement = site.main.value().detach(), site.arrangement()
    if sampled and not scheme.svd_rank:  # a few rows would be all low-rank term
        value = arrangement.to_stored(value).flatten(0, -2)[:: max(1, value.numel() // _SAMPLE)]
        arrangement = Arrangement.of(value.shape)
    with trying_to("quantize", site.main.name):
        weight = quantize_weight(value, replace(scheme, static=False), arrangement)
    return weight._error or 0.0


def _within_error(site: Site, scheme: Scheme, usual: Scheme | str, limit: float) -> Scheme | str:
    """The narrowest that passes. Under 8 bits, what the site would usually get is the floor."""
    floor = _bits(usual) if isinstance(usual, Scheme) and _bits(scheme) < 8 else 0
    for rung in (rung for rung in _ladder(scheme) if _bits(rung) >= floor):
        promising = _error(site, rung, sampled=True) < 1.1 * limit
        if promising and _error(site, rung, sampled=False) <= limit:
            return rung
    return f"its error is over {limit:.2%} even at {WIDTHS[-1]} bits"


def _within_budget(
    model: nn.Module,
    scheme: Scheme,
    choices: Decisions,
    free: list[Site],
    budget: int,
    batches: Sequence[Batch] | None,
) -> Decisions:
    """Start narrowest, and keep taking the step that saves the most loss for each byte."""
    ladder = _ladder(scheme)
    smallest = _model_bytes(model, choices | dict.fromkeys(free, ladder[0]))
    if smallest > budget:
        raise ValueError(
            f"the model does not fit a budget of {budget:,} bytes: "
            f"it takes {smallest:,} even at {WIDTHS[0]} bits"
        )
    sizes = {site: [_bytes(site, rung) for rung in ladder] for site in free}
    losses = {
        site: [factor * _error(site, rung, sampled=True) ** 2 for rung in ladder]
        for site, factor in _sensitivities(model, free, batches).items()
    }

    def steps_up(index: int, start: int) -> Iterator[tuple[float, int, int, int]]:
        size, loss = sizes[free[index]], losses[free[index]]
        for stop in range(start + 1, len(ladder)):
            if loss[stop] < loss[start]:
                yield (
                    (loss[stop] - loss[start]) / max(size[stop] - size[start], 1),
                    index,
                    start,
                    stop,
                )

    rungs, spare = [0] * len(free), budget - smallest
    steps = sorted(step for index in range(len(free)) for step in steps_up(index, 0))
    while steps:
        _, index, start, stop = heapq.heappop(steps)
        cost = sizes[free[index]][stop] - sizes[free[index]][start]
        if start == rungs[index] and cost <= spare:
            rungs[index], spare = stop, spare - cost
            for step in steps_up(index, stop):
                heapq.heappush(steps, step)
    return {site: ladder[rung] for site, rung in zip(free, rungs, strict=True)}


def _sensitivities(
    model: nn.Module, sites: list[Site], batches: Sequence[Batch] | None
) -> dict[Site, float]:
    """The loss that a relative error of 1 in each weight would bring."""
    if batches and (measured := sensitivity.measured(model, sites, batches)):
        sensitivities = {
            site: each * _squares(site.main.value()) for site, each in measured.items()
        }
        typical = sorted(sensitivities.values())[len(sensitivities) // 2]
        return {site: sensitivities.get(site, typical) for site in sites}
    # Unmeasured, layers count alike, but the head as all of them: nothing after it evens it out.
    heads = output_heads(model, sites)
    return {s: len(sites) if any(p.module in heads for p in s.places) else 1 for s in sites}


def _squares(weight: Tensor) -> float:
    return float(weight.detach().float().norm()) ** 2


def _bytes(site: Site, scheme: Scheme) -> int:
    return Panels(site.settled(scheme)[0], site.arrangement().stored).nbytes + _HEADER_BYTES


def _model_bytes(model: nn.Module, choices: Decisions) -> int:
    """At least what the model will take, in memory or in its checkpoint's weight files."""
    tensors = [t for t in model.state_dict(keep_vars=True).values() if isinstance(t, Tensor)]
    sizes = {id(tensor): _held(tensor) for tensor in tensors}
    for site, choice in choices.items():
        if isinstance(choice, Scheme):
            sizes[id(site.main.value())] = _bytes(site, choice)
    return sum(sizes.values())


def _held(tensor: Tensor) -> int:
    if isinstance(tensor, QuantizedWeight):
        return tensor._qweight.nbytes + _HEADER_BYTES
    return 0 if nn.parameter.is_lazy(tensor) else tensor.numel() * tensor.itemsize + _ENTRY_BYTES
