"""Candidates as data. The check that rejects a kernel also words the reason."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from bitlathe.dispatch.explanation import Choice, announce
from bitlathe.dispatch.isa import REFERENCE, limits, target_objection
from bitlathe.dispatch.probation import Probation
from bitlathe.formats.names import dtype_name
from bitlathe.jit.settings import verbose
from bitlathe.jit.targets import Target

Problem = TypeVar("Problem")  # a frozen dataclass whose str() describes it
Checked = TypeVar("Checked", contravariant=True)
Kernel = TypeVar("Kernel")

_REMEMBERED_CHOICES = 4096  # for each table; problems that hold sizes have no natural bound


class UnsupportedError(ValueError):
    """No kernel serves this combination. The message names the nearest ones that work."""


class Requirement(Protocol[Checked]):
    def objection(self, problem: Checked, /) -> str | None:
        """Why the candidate cannot serve this problem; None if it can."""


@dataclass(frozen=True)
class OneOf:
    """A field of the problem has one of these values."""

    field: str
    allowed: tuple[object, ...]

    def objection(self, problem: object, /) -> str | None:
        value = getattr(problem, self.field)
        if value in self.allowed:
            return None
        *others, last = map(dtype_name, self.allowed)
        needed = f"{', '.join(others)} or {last}" if others else last
        return f"{self.field.replace('_', ' ')} is {dtype_name(value)}; needs {needed}"


@dataclass(frozen=True)
class Candidate(Generic[Problem, Kernel]):
    name: str
    build: Callable[[Problem], Kernel]
    requires: Sequence[Requirement[Problem]] = ()
    target: Target | str = REFERENCE  # a string for code that is not generated for a CPU
    # For a kernel that only a call can test: makes one that checks itself, and can step aside.
    checked: Callable[[Probation[Kernel]], Kernel] | None = None

    @property
    def target_name(self) -> str:
        return self.target if isinstance(self.target, str) else self.target.name

    def target_objection(self) -> str | None:
        return target_objection(self.target) if isinstance(self.target, Target) else None

    def objection(self, problem: Problem) -> str | None:
        reasons = (need.objection(problem) for need in self.requires)
        return self.target_objection() or next(filter(None, reasons), None)


class Table(Generic[Problem, Kernel]):
    """One operator's candidates, best first.

    `alternatives` maps fields of the problem to the values to offer when nothing serves it.
    """

    def __init__(
        self,
        op: str,
        candidates: Iterable[Candidate[Problem, Kernel]],
        alternatives: Mapping[str, Sequence[object]] | None = None,
    ) -> None:
        self.op = op
        self.candidates = tuple(candidates)
        self._alternatives = alternatives or {}
        self._chosen: dict[object, tuple[Choice, Kernel]] = {}

    def choose(self, problem: Problem) -> tuple[Choice, Kernel]:
        """Build the best kernel for `problem`, once for each set of limits."""
        key = (problem, limits())
        chosen = self._chosen.get(key)
        if chosen is None:
            if len(self._chosen) >= _REMEMBERED_CHOICES:
                self._chosen.clear()
            chosen = self._chosen[key] = self._build_best(problem)
        return chosen

    def _build_best(
        self, problem: Problem, failed: Mapping[str, str] | None = None
    ) -> tuple[Choice, Kernel]:
        """`failed` says why each of some candidates did not pass its probation."""
        failed = failed or {}
        rejected, unusable = {}, {}
        for candidate in self.candidates:
            name, target = candidate.name, candidate.target_name
            if reason := failed.get(name) or candidate.objection(problem):
                rejected[name] = reason
                if candidate.target_objection():
                    unusable[target] = reason
                continue
            choice = Choice(self.op, name, target, str(problem), rejected, unusable)
            if verbose():
                announce(choice)
            if candidate.checked is None:
                return choice, candidate.build(problem)
            return choice, candidate.checked(self._probation(candidate, choice, problem, failed))
        nearest = "; ".join(self._nearest(problem))
        raise UnsupportedError(
            f"{self.op} has no kernel for {problem}: {rejected[self.candidates[-1].name]}"
            + (f". The nearest that work: {nearest}" if nearest else "")
        )

    def _probation(
        self,
        candidate: Candidate[Problem, Kernel],
        choice: Choice,
        problem: Problem,
        failed: Mapping[str, str],
    ) -> Probation[Kernel]:
        return Probation(
            choice,
            build=partial(candidate.build, problem),
            build_reference=partial(self.candidates[-1].build, problem),
            choose_next=lambda reason: self._build_best(problem, {**failed, choice.kernel: reason}),
        )

    def _nearest(self, problem: Any) -> list[str]:
        neighbours = (
            dataclasses.replace(problem, **{field: value})
            for field, values in self._alternatives.items()
            for value in values
        )
        return [
            str(neighbour)
            for neighbour in neighbours
            if any(candidate.objection(neighbour) is None for candidate in self.candidates)
        ]
