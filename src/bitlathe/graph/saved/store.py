"""The files of saved graphs. A damaged entry is a miss."""

import zlib

from bitlathe.jit import cache
from bitlathe.jit.quotas import PLANS


def read(key: str) -> str | None:
    if not PLANS.most_bytes() or (entry := cache.read(key, PLANS.suffix)) is None:
        return None
    PLANS.note_use(key)
    return zlib.decompress(entry).decode()


def write(key: str, text: str) -> None:
    if PLANS.most_bytes():
        cache.write(key, zlib.compress(text.encode(), 1), PLANS.suffix)
        PLANS.trim()
