"""Running the model on the thread that loaded it, while another speaks HTTP.

Each thread that calls PyTorch gets a team of workers of its own. Once there are more workers than
cores, even idle ones, OpenMP lets them sleep at every barrier, and decoding loses a third.
"""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import torch

T = TypeVar("T")
_Task = tuple[Future[Any], Callable[[], Any]]
_LONGEST_WAIT = 0.25  # seconds


class ModelThread:
    def __init__(self) -> None:
        self._queue: SimpleQueue[_Task | None] = SimpleQueue()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._queue.put((future, work))
        return future

    def stop(self) -> None:
        self._queue.put(None)

    def run(self) -> None:
        """Do the work that is submitted, in order, until it is stopped."""
        for future, work in iter(self._next, None):
            if future.set_running_or_notify_cancel():
                try:
                    with torch.no_grad():
                        future.set_result(work())
                except Exception as error:
                    future.set_exception(error)

    def _next(self) -> _Task | None:
        """Python handles signals only on this thread, and one that misses a wait cannot end it."""
        while True:
            with suppress(Empty):
                return self._queue.get(timeout=_LONGEST_WAIT)
