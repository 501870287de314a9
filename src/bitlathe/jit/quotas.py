"""Size limits for the kinds of file in the cache folder. The least recently used go first."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bitlathe.jit.settings import cache_folder


@dataclass(frozen=True)
class Quota:
    suffix: str
    variable: str  # of the environment
    usual_megabytes: int

    def most_bytes(self) -> int:
        """0 if nothing is saved or read."""
        text = os.environ.get(self.variable) or str(self.usual_megabytes)
        if not text.isdecimal():
            raise ValueError(f"{self.variable} must be a whole number of megabytes, not {text!r}")
        return int(text) * 10**6

    def used_bytes(self) -> int:
        return sum(size for _, size, _ in self._entries())

    def path(self, key: str) -> Path:
        return cache_folder() / f"{key}.{self.suffix}"

    def note_use(self, key: str) -> None:
        with suppress(OSError):
            os.utime(self.path(key))

    def trim(self, spare_bytes: int = 0) -> None:
        room = self.most_bytes() - spare_bytes
        for _, size, path in sorted(self._entries(), reverse=True):
            if (room := room - size) < 0:
                with suppress(OSError):
                    path.unlink()

    def __str__(self) -> str:
        return f"{self.used_bytes() / 1e6:,.1f} MB of {self.most_bytes() / 1e6:,.0f}"

    def _entries(self) -> list[tuple[float, int, Path]]:
        """When each was last used, its size and its path."""
        entries = []
        for path in cache_folder().glob(f"*.{self.suffix}"):
            with suppress(OSError):  # another process has removed it
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, path))
        return entries


PLANS = Quota("plan", "BITLATHE_PLAN_CACHE_MB", 256)
PACKED_WEIGHTS = Quota("weights", "BITLATHE_WEIGHT_CACHE_MB", 10_000)
