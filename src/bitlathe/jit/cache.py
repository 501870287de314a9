"""Machine code and saved plans on disk. An entry starts with a checksum; a bad one is a miss."""

import contextlib
import hashlib
import uuid

from bitlathe.jit.settings import cache_folder

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def key_for(*ingredients: str) -> str:
    return hashlib.sha256("\0".join(ingredients).encode()).hexdigest()[:40]


def read(key: str, suffix: str = "kernel") -> bytes | None:
    try:
        entry = (cache_folder() / f"{key}.{suffix}").read_bytes()
    except OSError:
        return None
    checksum, code = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return code if checksum == _checksum(key, code) else None


def write(key: str, code: bytes, suffix: str = "kernel") -> None:
    """Best effort: without a cache, the next process only compiles again."""
    folder = cache_folder()
    draft = folder / f"{uuid.uuid4().hex}.draft"
    with contextlib.suppress(OSError):
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft.write_bytes(_checksum(key, code) + code)
            draft.replace(folder / f"{key}.{suffix}")  # other processes see all of it or none
        finally:
            draft.unlink(missing_ok=True)


def _checksum(key: str, code: bytes) -> bytes:
    """Covers the key, so that another kernel's entry under this name is a miss too."""
    return hashlib.sha256(key.encode() + code).digest()
