"""Giving freed memory back to the system while a checkpoint is converted."""

import ctypes
from contextlib import suppress


def trim_heap() -> None:
    """Unpacked codes leave holes between small, lasting objects, which glibc keeps unless asked."""
    with suppress(AttributeError, OSError, TypeError):  # any other C library
        ctypes.CDLL(None).malloc_trim(0)
