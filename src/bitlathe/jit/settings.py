"""The environment variables that steer compilation."""

import os
from pathlib import Path

import platformdirs


def verbose() -> bool:
    return os.environ.get("BITLATHE_VERBOSE", "") not in ("", "0")


def cache_folder() -> Path:
    return Path(os.environ.get("BITLATHE_CACHE_DIR") or platformdirs.user_cache_dir("bitlathe"))
