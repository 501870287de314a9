"""Timing on a noisy machine: contenders take turns, and each is judged by its median."""

import gc
import math
import statistics
from collections import deque
from collections.abc import Callable, Mapping
from time import perf_counter

Work = Callable[[], object]
Sampler = Callable[[], float]  # takes one measurement

FEWEST_ROUNDS = 3
_SHORTEST_SAMPLE = 0.01  # seconds; quicker work is repeated, so that the clock's cost vanishes


def interleave(samplers: Mapping[str, Sampler], seconds: float) -> dict[str, float]:
    """Each sampler's median, over as many rounds as start within `seconds`."""
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    order = deque(samplers)
    rounds, deadline = 0, perf_counter() + seconds
    collecting = gc.isenabled()
    gc.disable()  # a collection would be charged to whoever happened to be running
    try:
        while rounds < FEWEST_ROUNDS or perf_counter() < deadline:
            for name in order:
                samples[name].append(samplers[name]())
            order.rotate()
            rounds += 1
    finally:
        if collecting:
            gc.enable()
    return {name: statistics.median(taken) for name, taken in samples.items()}


def median_seconds(
    works: Mapping[str, Work], seconds: float, *, settle: bool = False
) -> dict[str, float]:
    """The median time of one call of each, measured in turns for about `seconds` in all.

    With `settle`, an untimed call opens each turn. The last contender has taken the cache, and
    if it has a thread pool of its own, that keeps spinning for some milliseconds.
    """
    return interleave({name: _stopwatch(work, settle) for name, work in works.items()}, seconds)


def _stopwatch(work: Work, settle: bool) -> Sampler:
    def seconds_per_call(calls: int) -> float:
        if settle:
            work()
        started = perf_counter()
        for _ in range(calls):
            work()
        return (perf_counter() - started) / calls

    work()  # the first call compiles kernels and faults pages in
    calls = math.ceil(_SHORTEST_SAMPLE / max(seconds_per_call(1), 1e-6))
    return lambda: seconds_per_call(calls)
