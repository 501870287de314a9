"""Filling or replacing a folder so that a failure or a kill never damages what was there."""

import ctypes
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bitlathe.models.checkpoints.folders import (
    CONFIG,
    JOB,
    STAGING,
    WEIGHT_NAMES,
    Folder,
    is_checkpoint,
)


def require_empty(folder: Folder) -> None:
    """Refuse a path that is neither missing nor an empty folder."""
    path = Path(folder)
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"{path} is a file, not a folder")
    if (path / JOB).is_file():  # repeating that job would write over whatever came here meanwhile
        raise FileExistsError(
            f"{path} holds an unfinished `bitlathe quantize`; repeat it, or delete the folder"
        )
    if path.exists() and _contents(path):
        raise FileExistsError(f"the folder {path} is not empty")


def _contents(folder: Path) -> list[Path]:
    """What a killed save left behind does not count."""
    return [path for path in folder.iterdir() if not path.name.startswith(STAGING)]


@contextmanager
def staged(folder: Folder, *, overwrite: bool) -> Iterator[Path]:
    """A new folder to fill. Its files become `folder` only when the block has succeeded."""
    replacing = overwrite and is_checkpoint(folder)
    if not replacing:
        try:
            require_empty(folder)
        except FileExistsError as error:
            hint = (
                "only a checkpoint is overwritten"
                if overwrite
                else "overwrite=True replaces a checkpoint"
            )
            raise FileExistsError(f"{error}; {hint}") from None
    target = Path(folder).resolve()
    # An empty folder is filled, not replaced: it may be a mount point or the working directory.
    filling = target.exists() and not replacing
    staging = (target if filling else target.parent) / f"{STAGING}{uuid.uuid4().hex}"
    staging.mkdir(parents=True)
    try:
        yield staging
        for path in staging.glob("*.safetensors"):  # they are born private, whatever the umask
            path.chmod(staging.stat().st_mode & 0o666)
        if replacing:
            _keep_other_files(target, staging)
        for path in staging.rglob("*"):
            if path.is_file() and not path.is_symlink() and os.access(path, os.W_OK):
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
        if replacing:
            _exchange(staging, target)
        elif filling:
            require_empty(target)
            for path in sorted(staging.iterdir(), key=lambda path: path.name == CONFIG):
                path.rename(target / path.name)  # with the config, last, it becomes a checkpoint
        else:
            staging.rename(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _keep_other_files(old: Path, new: Path) -> None:
    """A tokenizer or a model card outlives the weights beside it."""
    stems = tuple(f"{name.removesuffix('.safetensors')}-" for name in WEIGHT_NAMES)
    for path in _contents(old):
        shard = path.name.startswith(stems) and "-of-" in path.name
        weights = shard or path.name.removesuffix(".index.json") in WEIGHT_NAMES
        if weights or (new / path.name).exists():
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.copytree(path, new / path.name, symlinks=True)
        else:
            shutil.copy2(path, new / path.name, follow_symlinks=False)
    shutil.copymode(old, new)


def _exchange(first: Path, second: Path) -> None:
    """Swap two folders: in one step on Linux, and elsewhere with both whole at every moment."""
    if sys.platform == "linux" and (rename := getattr(ctypes.CDLL(None), "renameat2", None)):
        here, exchange = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
        if rename(here, bytes(first), here, bytes(second), exchange) == 0:
            return
    aside = second.rename(second.with_name(f"{second.name}.old-{uuid.uuid4().hex}"))
    try:
        first.rename(second)
    except BaseException:
        aside.rename(second)
        raise
    aside.rename(first)
