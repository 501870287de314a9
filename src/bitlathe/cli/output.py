"""Printing. Results go to standard output, and progress to standard error."""

import json
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

Move = Callable[[str, float, int], None]  # the item, how many are done, and of how many


def _console(*, stderr: bool = False) -> Console:
    """Text is printed as it is: brackets and colons in it are never markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def show(content: RenderableType) -> None:
    _console().print(content, soft_wrap=isinstance(content, str))


def note(text: str) -> None:
    _console(stderr=True).print(text, soft_wrap=True)


def token_rate(tokens: int, seconds: float) -> str:
    return f"{tokens} tokens in {seconds:.1f} s, {tokens / seconds:.1f} tokens/s"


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


@contextmanager
def step(description: str, counting: str = "") -> Iterator[Move]:
    """Show that something slow is under way: a bar on a terminal, one line in a log.

    Yields a function that moves the bar. If `counting` names the items, a log gets a line for
    each whole one too, or for each tenth of them if there are many.
    """
    console = _console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(20), TimeElapsedColumn()
    # Few redraws, since some steps are timing a model.
    bar = Progress(*columns, console=console, refresh_per_second=2, disable=not console.is_terminal)
    if bar.disable:
        note(description)
    task = bar.add_task(description, total=None)
    logged = 0

    def move(_: str, done: float, total: int) -> None:
        nonlocal logged
        bar.update(task, completed=done, total=total)
        if bar.disable and counting and int(done) >= logged + max(total // 10, 1) and total > 1:
            logged = int(done)
            note(f"{logged} of {total} {counting} done")

    # What a model's own code prints must not land among the results.
    with redirect_stdout(sys.stderr), nullcontext() if bar.disable else bar:
        yield move
        bar.update(task, completed=1, total=1)


@contextmanager
def silent_step(description: str, counting: str = "") -> Iterator[Move]:
    """`step` for the workers that leave the talking to their leader."""
    with redirect_stdout(sys.stderr):
        yield lambda *_: None
