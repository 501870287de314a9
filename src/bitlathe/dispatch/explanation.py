"""What the dispatcher chose while something ran, and why."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Choice:
    """The kernel that serves one problem. `rejected` maps each better kernel to why it lost."""

    op: str
    kernel: str
    target: str
    problem: str
    rejected: Mapping[str, str] = field(default_factory=dict, hash=False)
    # The targets whose kernels all lost, and why. That is the same for every problem.
    _unusable: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)

    def __str__(self) -> str:
        return "\n".join([*self._own_lines(), *_target_lines(self._unusable)])

    def _own_lines(self) -> Iterator[str]:
        yield f"{self.op}: {self.problem}"
        yield f"  runs {self.kernel} on {self.target}"
        for reason, (first, *others) in _by_reason(self.rejected).items():
            if reason not in self._unusable.values():
                yield f"  not {first}{f' and {len(others)} more' if others else ''}: {reason}"


def _by_reason(reasons: Mapping[str, str]) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(name)
    return names


def _target_lines(unusable: Mapping[str, str]) -> list[str]:
    return [f"not on {', '.join(names)}: {why}" for why, names in _by_reason(unusable).items()]


class Explanation(tuple[Choice, ...]):
    """One choice for every operator call, in order. Printing it counts the repeats."""

    def __str__(self) -> str:
        lines, unusable = [], dict[str, str]()
        for choice, count in Counter(self).items():
            heading, *details = choice._own_lines()
            lines += [f"{count} x {heading}", *details]
            unusable.update(choice._unusable)
        return "\n".join([*lines, *_target_lines(unusable)]) or "no bitlathe operator ran"

    __repr__ = __str__


RECORDING: ContextVar[list[Choice] | None] = ContextVar("recording", default=None)


def record(choice: Choice) -> None:
    """Operators call this every time they run."""
    choices = RECORDING.get()
    if choices is not None:
        choices.append(choice)


def amend(recorded: Choice, actual: Choice) -> None:
    """The call that was just recorded runs another kernel after all."""
    choices = RECORDING.get()
    if choices and choices[-1] is recorded:
        choices[-1] = actual


def announce(choice: Choice) -> None:
    print(f"bitlathe: {choice}", file=sys.stderr)


def explain(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> Explanation:
    """Call `function(*args, **kwargs)` and return the kernel choices made meanwhile."""
    choices: list[Choice] = []
    token = RECORDING.set(choices)
    try:
        function(*args, **kwargs)
    finally:
        RECORDING.reset(token)
    return Explanation(choices)
