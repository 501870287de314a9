"""Keeping Python's garbage collector out of work that makes many objects and little garbage.

With torch and transformers imported, a full collection looks at a million objects and takes half a
second. Python starts one whenever enough new objects have survived, as those of a model all do.
"""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_RARELY = 200_000  # new objects between two collections; Python's own setting is about 1,000
# So many objects may skip being counted. Past that, a program that makes and drops one model after
# another gets the full collections that free them.
_allowance = 300_000


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """It leaves alone a program that steers the collector itself."""
    global _allowance
    usual = gc.get_threshold()
    if not gc.isenabled() or not 0 < usual[0] < _RARELY:
        yield
        return
    gc.set_threshold(_RARELY)
    try:
        yield
    finally:
        _allowance -= gc.get_count()[0]
        if _allowance > 0 and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()  # which has moved the new objects to the oldest generation, uncounted
        gc.set_threshold(*usual)


def spare_existing_objects() -> None:
    """From now on, collections look only at newer objects. For a process that is our own."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton would report its objects as leaked
