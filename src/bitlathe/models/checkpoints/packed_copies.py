"""A copy of a checkpoint's quantized weights in the cache folder, laid out as kernels read them.

A process maps that file and uses the weights where they lie. So it repacks nothing and asks the
system for no fresh memory, and all processes that load one checkpoint share the same pages. The
mapping is copy-on-write, and a copy is only ever replaced whole, never written into.

    [weight, padded to whole pages] ... [seal]

The seal is a digest of the weights' checksums, of the state of the files that they came from, and
of the code that defines the layout. A copy with another seal is damaged or stale, and is made anew.
"""

import hashlib
import mmap
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from bitlathe.formats import panels
from bitlathe.formats.canonical import Header
from bitlathe.formats.checksum import bytes_of
from bitlathe.formats.huge_pages import HUGE_PAGE
from bitlathe.formats.panels import Panels
from bitlathe.jit.cache import key_for
from bitlathe.jit.fingerprints import source_digest
from bitlathe.jit.quotas import PACKED_WEIGHTS
from bitlathe.models.checkpoints.tensor_files import Stored
from bitlathe.ops._checksum import checksum

LEAST_BYTES = 64 * 10**6  # a smaller model loads at once, and has little to share
_SHARE_OF_DISK = 1 / 4  # of its free space, that one copy may take
_PATIENCE = 120  # seconds to wait for another process that is making a copy
_PAGE = 4096
_SEAL_BYTES = hashlib.sha256().digest_size
_LAYOUT = source_digest(Path(panels.__file__).parent)


class PackedCopy:
    def __init__(self, stored: Mapping[str, Stored], headers: Mapping[str, Header]) -> None:
        self._keys = sorted(stored, key=lambda key: (stored[key].file, stored[key].start))
        self._sizes = [Panels(headers[key].format, headers[key].shape).nbytes for key in self._keys]
        *self._starts, self._end = accumulate(
            (size + -size % _PAGE for size in self._sizes), initial=0
        )
        self._files = sorted(map(Path.resolve, {data.file for data in stored.values()}))
        # The name leaves out the files' state, so a checkpoint that is saved again gets no second.
        self._name = key_for(*map(str, self._files), *(stored[key].name for key in self._keys))
        self._path, self._origin = PACKED_WEIGHTS.path(self._name), self._origin_now()

    def buffers(self, pack: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Each weight's packed bytes, or none at all if there can be no copy.

        `pack` reads one weight from the checkpoint, and is called only if the copy has to be made.
        """
        if not LEAST_BYTES <= self._end < PACKED_WEIGHTS.most_bytes():
            return {}
        if buffers := self._mapped():
            return buffers
        with suppress(OSError, NotImplementedError):  # no room, no right, no locks or no patience
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self._path.with_name("weights.lock"), _PATIENCE):
                if buffers := self._mapped():  # the process before us has just made it
                    return buffers
                self._write(pack)
        return self._mapped()

    def _mapped(self) -> dict[str, Tensor]:
        try:
            with self._path.open("rb") as file:
                if os.fstat(file.fileno()).st_size != self._end + _SEAL_BYTES:
                    return {}
                pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        except OSError:
            return {}
        with suppress(AttributeError, OSError):  # only some systems have huge pages for files
            pages.madvise(mmap.MADV_HUGEPAGE)
        with torch.inference_mode(False):  # the buffers must serve inside that mode and outside
            buffers = [
                torch.frombuffer(pages, dtype=torch.uint8, count=size, offset=start)
                for start, size in zip(self._starts, self._sizes, strict=True)
            ]
        if pages[self._end :] != self._seal(map(checksum, buffers)):
            return {}
        PACKED_WEIGHTS.note_use(self._name)
        return dict(zip(self._keys, buffers, strict=True))

    def _write(self, pack: Callable[[str], Tensor]) -> None:
        """The caller holds the lock, so one draft serves all, and a killed process leaves one."""
        draft = PACKED_WEIGHTS.path("draft")
        for old in (draft, self._path):
            old.unlink(missing_ok=True)
        if self._end > shutil.disk_usage(draft.parent).free * _SHARE_OF_DISK:
            return
        PACKED_WEIGHTS.trim(self._end + _SEAL_BYTES)
        try:
            draft.touch(0o600)
            with draft.open("wb") as file:
                file.writelines(_in_huge_pages(self._contents(pack)))
            if self._origin_now() == self._origin:  # or the checkpoint has changed meanwhile
                draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)

    def _contents(self, pack: Callable[[str], Tensor]) -> Iterator[memoryview]:
        checksums = []
        for buffer in map(pack, self._keys):
            checksums.append(checksum(buffer))
            yield bytes_of(buffer)
            yield memoryview(bytes(-len(buffer) % _PAGE))
        yield memoryview(self._seal(checksums))

    def _origin_now(self) -> list[tuple[int, ...]]:
        """Any write to a file changes its ctime, even if its mtime is set back afterwards."""
        return [
            (x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in map(os.stat, self._files)
        ]

    def _seal(self, checksums: Iterable[int]) -> bytes:
        facts = self._name, self._origin, _LAYOUT, [*checksums]
        return hashlib.sha256(repr(facts).encode()).digest()


def _in_huge_pages(pieces: Iterable[memoryview]) -> Iterator[memoryview]:
    """Linux caches a part of a file in a huge page only if one write covers all of that page."""
    page, filled = memoryview(bytearray(HUGE_PAGE)), 0
    for piece in pieces:
        while count := min(len(piece), HUGE_PAGE - filled):
            page[filled : filled + count], piece = piece[:count], piece[count:]
            if (filled := (filled + count) % HUGE_PAGE) == 0:
                yield page
    yield page[:filled]
