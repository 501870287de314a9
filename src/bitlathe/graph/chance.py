"""Noticing a model that draws Python's or NumPy's random numbers, which a trace would freeze."""

import pickle
import random
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import numpy as np

from bitlathe.graph.recorder import UntraceableError
from bitlathe.graph.specs import MODEL_LIBRARIES

T = TypeVar("T")


def without_chance(trace: Callable[[], T]) -> T:
    """All threads share the generators. If one has moved, a slower second trace finds out who."""
    before = _states()
    result = trace()
    if _states() == before:
        return result
    suspects: list[str] = []

    def watch(frame: FrameType, event: str, _: Any) -> None:
        library = frame.f_globals.get("__name__", "").partition(".")[0]
        if event == "call" and library in MODEL_LIBRARIES and "random" in frame.f_code.co_names:
            suspects.append(frame.f_code.co_qualname)

    profiler = sys.getprofile()
    sys.setprofile(watch)  # for this thread alone
    try:
        result = trace()
    finally:
        sys.setprofile(profiler)
    if suspects:
        raise UntraceableError(f"{suspects[0]} draws Python's random numbers")
    return result


def _states() -> Any:
    return random.getstate(), pickle.dumps(np.random.get_state())
