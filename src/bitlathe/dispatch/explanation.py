"""What the dispatcher chose while something ran, and why."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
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

    def __str__(self) -> str:
        kernels_by_reason = defaultdict(list)
        for kernel, reason in self.rejected.items():
            kernels_by_reason[reason].append(kernel)
        lines = [f"{self.op}: {self.problem}", f"  runs {self.kernel} on {self.target}"]
        for reason, (first, *others) in kernels_by_reason.items():
            more = f" and {len(others)} more" if others else ""
            lines.append(f"  not {first}{more}: {reason}")
        return "\n".join(lines)


class Explanation(tuple[Choice, ...]):
    """One choice for every operator call, in order. Printing it counts the repeats."""

    def __str__(self) -> str:
        counted = [f"{count} x {choice}" for choice, count in Counter(self).items()]
        return "\n".join(counted) or "no bitlathe operator ran"

    __repr__ = __str__


RECORDING: ContextVar[list[Choice] | None] = ContextVar("recording", default=None)


def record(choice: Choice) -> None:
    """Operators call this every time they run."""
    choices = RECORDING.get()
    if choices is not None:
        choices.append(choice)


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
