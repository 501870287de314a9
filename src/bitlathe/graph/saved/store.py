"""The folder of saved graphs. A damaged entry is a miss, and the least recently used go first."""

import os
import zlib
from contextlib import suppress
from pathlib import Path

from bitlathe.jit import cache
from bitlathe.jit.settings import cache_folder

_SUFFIX = "plan"
_LIMIT, _USUAL_MEGABYTES = "BITLATHE_PLAN_CACHE_MB", 256


def most_bytes() -> int:
    """0 if nothing is saved or read."""
    text = os.environ.get(_LIMIT) or str(_USUAL_MEGABYTES)
    if not text.isdecimal():
        raise ValueError(f"{_LIMIT} must be a whole number of megabytes, not {text!r}")
    return int(text) * 10**6


def read(key: str) -> str | None:
    if (entry := cache.read(key, _SUFFIX)) is None:
        return None
    with suppress(OSError):
        os.utime(cache_folder() / f"{key}.{_SUFFIX}")
    return zlib.decompress(entry).decode()


def write(key: str, text: str) -> None:
    if not (room := most_bytes()):
        return
    cache.write(key, zlib.compress(text.encode(), 1), _SUFFIX)
    for _, size, path in sorted(_entries(), reverse=True):
        if (room := room - size) < 0:
            with suppress(OSError):
                path.unlink()


def used_bytes() -> int:
    return sum(size for _, size, _ in _entries())


def _entries() -> list[tuple[float, int, Path]]:
    """When each was last used, its size and its path."""
    entries = []
    for path in cache_folder().glob(f"*.{_SUFFIX}"):
        with suppress(OSError):  # another process has removed it
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    return entries
