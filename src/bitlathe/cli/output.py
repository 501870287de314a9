"""Printing. Results go to standard output, and progress to standard error."""

import json
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table


def _console(*, stderr: bool = False) -> Console:
    """Text is printed as it is: brackets and colons in it are never markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def show(content: RenderableType) -> None:
    _console().print(content, soft_wrap=isinstance(content, str))


def note(text: str) -> None:
    _console(stderr=True).print(text, soft_wrap=True)


def show_json(data: object) -> None:
    print(json.dumps(_finite(data), indent=2))


def _finite(data: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_finite(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data


def table(label: str, *numbers: str) -> Table:
    """A table with one column of labels, then columns of numbers."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    made.add_column(label, overflow="fold")
    for heading in numbers:
        made.add_column(heading, justify="right", overflow="fold")
    return made


def number(value: float) -> str:
    """Three significant digits or more, with no exponent."""
    if isinstance(value, int) or value == 0 or not math.isfinite(value):
        return f"{value:.0f}"
    return f"{value:.{min(max(2 - math.floor(math.log10(abs(value))), 0), 6)}f}"


def figure(name: str, value: float) -> str:
    return _FORMATS[name].format(value) if name in _FORMATS else number(value)


_FORMATS = {"cosine": "{:.5f}", "error": "{:.2%}", "top1": "{:.1%}", "perplexity": "{:.2f}"}


@contextmanager
def step(description: str) -> Iterator[None]:
    """Show that something slow is under way: a spinner on a terminal, one line in a log."""
    if not sys.stderr.isatty():
        note(description)
        yield
        return
    columns = SpinnerColumn(finished_text="-"), TextColumn("{task.description}", markup=False)
    with Progress(
        *columns, TimeElapsedColumn(), console=_console(stderr=True), refresh_per_second=2
    ) as progress:
        task = progress.add_task(description, total=1)
        yield
        progress.advance(task)
