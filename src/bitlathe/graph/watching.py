"""Seeing which plans a compiled model's calls ran, in order to replay one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

if TYPE_CHECKING:
    from bitlathe.graph.memory import Frame
    from bitlathe.graph.plan import Plan


class Run(NamedTuple):
    plan: Plan
    arguments: Sequence[Any]
    frame: Frame
    results: Sequence[Any]


class ModelCall(NamedTuple):
    model: nn.Module
    keywords: dict[str, Any]
    output: Any
    run: Run


class Watch:
    def __init__(self) -> None:
        self.last: ModelCall | None = None  # if it took keywords alone, and was one plan
        self.runs: list[Run | None] = []  # of the call in progress; None for PyTorch's


_WATCH: ContextVar[Watch | None] = ContextVar("watch", default=None)


@contextmanager
def watching() -> Iterator[Watch]:
    token = _WATCH.set(watch := Watch())
    try:
        yield watch
    finally:
        _WATCH.reset(token)


def note_run(run: Run | None) -> None:
    if (watch := _WATCH.get()) is not None:
        watch.runs.append(run)


def note_call(model: nn.Module, args: Sequence[Any], keywords: dict[str, Any], output: Any) -> None:
    if (watch := _WATCH.get()) is not None:
        run = watch.runs[0] if len(watch.runs) == 1 and not args else None
        watch.last, watch.runs = run and ModelCall(model, keywords, output, run), []
