"""Where a compiled model's time goes, step by step."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from bitlathe.bench.timing import median_seconds
from bitlathe.graph.profiling import PROFILE, Profile

_SECONDS = 1.0


@dataclass(frozen=True)
class Step:
    kernel: str
    problem: str
    shape: tuple[int, ...]
    operations: int
    nbytes: int
    seconds: float  # the median


@dataclass(frozen=True)
class Pass:
    steps: list[Step]  # of the plans that it ran, in order
    seconds: float  # when it is left whole, with whatever runs outside plans

    def alike(self) -> list[list[Step]]:
        """Steps of one kernel on one problem together, the longest in all first."""
        groups = defaultdict(list)
        for step in self.steps:
            groups[step.kernel, step.problem, step.shape].append(step)
        return sorted(groups.values(), key=lambda group: -sum(step.seconds for step in group))


def time_steps(call: Callable[[], object]) -> Pass:
    timings: Profile = {}

    def stepwise() -> None:
        token = PROFILE.set(timings)
        try:
            call()
        finally:
            PROFILE.reset(token)

    whole = median_seconds({"whole": call, "stepwise": stepwise}, _SECONDS)["whole"]
    steps = [
        Step(t.kernel, t.problem, t.shape, t.operations, t.nbytes, median(t.seconds))
        for t in timings.values()
    ]
    return Pass(steps, whole)
