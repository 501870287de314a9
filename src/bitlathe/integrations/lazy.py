"""Joining a library only once the user's program imports it, which takes seconds."""

import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def import_after(trigger: str, follower: str) -> None:
    """Import `follower` as soon as `trigger` has been imported."""
    if trigger in sys.modules:
        _join(trigger, follower)
    else:
        sys.meta_path.insert(0, _Follower(trigger, follower))


def _join(trigger: str, follower: str) -> None:
    """This runs inside somebody else's import, which must succeed whatever goes wrong here.

    Code that needs the follower imports it again, and so gets the error itself.
    """
    try:
        import_module(follower)
    except Exception as error:
        message = f"bitlathe cannot work with this version of {trigger.partition('.')[0]}"
        with suppress(RuntimeWarning):  # warnings may have been turned into errors
            warnings.warn(f"{message}: {error!r}", RuntimeWarning, stacklevel=2)


@dataclass(frozen=True)
class _Follower:
    trigger: str
    follower: str

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.trigger:
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _FollowedLoader(spec.loader, self.follower)  # type: ignore[assignment]
        return spec


class _FollowedLoader:
    def __init__(self, loader: Any, follower: str) -> None:
        self._loader, self._follower = loader, follower

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _join(module.__name__, self._follower)
