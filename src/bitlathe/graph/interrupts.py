"""Holding Ctrl-C back while a model is traced, until a point where it is safe to stop.

Python runs a signal's handler between any two bytecodes. Under a tracer that may be inside a call
from C++ that must not throw, which aborts the process, or halfway into one of torch's modes.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Handler = Callable[[int, Any], Any]


class _Held(threading.local):
    """Only the main thread receives signals, so in any other these stay empty."""

    def __init__(self) -> None:
        self.is_holding = False
        self.pending: dict[int, Callable[[], Any]] = {}


_held = _Held()


@contextmanager
def held() -> Iterator[None]:
    """Signals wait for `deliver`, or for the end. One that is sent twice does not wait."""
    if _held.is_holding or threading.current_thread() is not threading.main_thread():
        yield
        return
    current = {number: signal.getsignal(number) for number in signal.valid_signals()}
    handlers = {number: handler for number, handler in current.items() if callable(handler)}
    try:
        for number, handler in handlers.items():
            signal.signal(number, _holding(handler))
        _held.is_holding = True
        yield
    finally:
        _held.is_holding = False
        for number, handler in handlers.items():
            signal.signal(number, handler)
        deliver()


def deliver() -> None:
    """Run the handlers of the signals that have arrived. Call it where an exception is safe."""
    while _held.pending:
        _held.pending.popitem()[1]()


def _holding(handler: Handler) -> Handler:
    def hold(number: int, frame: Any) -> None:
        if _held.pending.pop(number, None) or not _held.is_holding:
            handler(number, frame)
        else:
            _held.pending[number] = lambda: handler(number, None)

    return hold
