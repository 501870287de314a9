"""Writing into a folder so that a failure or a kill leaves either the old files or the new.

New files are first written to a hidden *staging folder*. If the target does not exist, that folder
is renamed to it. Otherwise the target stays where it is, since it may be a mount point or the
working directory, or hold a log that is open. Several of its files must then change at one moment,
which no file system offers. So each name briefly becomes a link that passes through one switch:

    config.json -> STAGING/current/config.json        STAGING/current -> old, and then -> new

Turning the switch is one rename, and the links are then replaced by the files that they lead to.
Whenever the process dies, any program that opens the folder finds a whole checkpoint.
"""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from bitlathe.models.checkpoints.folders import (
    CONFIG,
    JOB,
    STAGING,
    Folder,
    is_checkpoint,
    weight_files_and_index,
)

_OLD, _NEW, _SWITCH = "old", "new", "current"
_LOCK = ".lock"


def require_empty(folder: Folder) -> None:
    """Refuse a path that is neither missing nor an empty folder."""
    path = Path(folder)
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"{path} is a file, not a folder")
    if (path / JOB).is_file():  # repeating that job would write over whatever came here meanwhile
        raise FileExistsError(
            f"{path} holds an unfinished `bitlathe quantize`; repeat it, or delete the folder"
        )
    if path.exists() and not all(map(_is_leftover, path.iterdir())):
        raise FileExistsError(f"the folder {path} is not empty")


@contextmanager
def staged(folder: Folder, *, overwrite: bool) -> Iterator[Path]:
    """A new folder to fill. Its files appear in `folder` only when the block has succeeded."""
    target = Path(folder).resolve()
    clear_stale(target)
    _require_free(folder, overwrite)
    with _staging_in(target if target.exists() else target.parent) as staging:
        yield staging / _NEW
        _flush(staging / _NEW)
        if target.exists():
            with _lock(target / f"{STAGING}switch"):  # against another save to the same folder
                _require_free(folder, overwrite)
                _switch(staging, target)
        else:
            (staging / _NEW).rename(target)


def clear_stale(folder: Path) -> None:
    """Remove the staging folders of dead saves, in this folder and beside it."""
    pattern = STAGING + "[0-9a-f]" * 8 + "*"
    for path in (*folder.glob(pattern), *folder.parent.glob(pattern)):
        staging = path.with_name(path.name.removesuffix(_LOCK))
        with suppress(OSError), _lock(staging, wait=False):  # a live save holds its lock
            _dismantle(staging)


def _require_free(folder: Folder, overwrite: bool) -> None:
    if overwrite and is_checkpoint(folder):
        return
    try:
        require_empty(folder)
    except FileExistsError as error:
        hint = (
            "only a checkpoint is overwritten"
            if overwrite
            else "overwrite=True replaces a checkpoint"
        )
        raise FileExistsError(f"{error}; {hint}") from None


def _is_leftover(path: Path) -> bool:
    """Of a killed save: its staging folder, its lock, or a link that was never switched on."""
    return path.name.startswith(STAGING) or (_leads_to_staging(path) and not path.exists())


def _leads_to_staging(path: Path, name: str = STAGING) -> bool:
    return path.is_symlink() and any(part.startswith(name) for part in path.readlink().parts)


@contextmanager
def _lock(path: Path, *, wait: bool = True) -> Iterator[None]:
    """The system releases it when its process dies."""
    file = path.with_name(f"{path.name}{_LOCK}")
    with FileLock(file, timeout=-1 if wait else 0):
        try:
            yield
        finally:
            with suppress(OSError):
                file.unlink()


@contextmanager
def _staging_in(holder: Path) -> Iterator[Path]:
    holder.mkdir(parents=True, exist_ok=True)
    staging = holder / f"{STAGING}{uuid.uuid4().hex}"
    with _lock(staging):
        try:
            (staging / _NEW).mkdir(parents=True)
            yield staging
        finally:
            _dismantle(staging)


def _flush(folder: Path) -> None:
    for name in _files_in(folder):
        if name.suffix == ".safetensors":  # they are born private, whatever the umask
            (folder / name).chmod(folder.stat().st_mode & 0o666)
        if os.access(folder / name, os.W_OK):
            with (folder / name).open("r+b") as file:
                os.fsync(file.fileno())


def _switch(staging: Path, target: Path) -> None:
    written = _files_in(staging / _NEW)
    outdated = [file.relative_to(target) for file in weight_files_and_index(target)]
    for name in written:
        if (target / name).is_dir():
            raise IsADirectoryError(f"cannot write {target / name}: it is a folder")
    try:
        _link_through_switch(staging, target, {*written, *outdated})
    except OSError:  # this file system has no links, so the files change one after another
        _unlink_from(staging)
        _move_files(staging / _NEW, target)
        for name in set(outdated) - set(written):
            (target / name).unlink()
    else:
        _put_link(staging / _SWITCH, _NEW, staging)


def _link_through_switch(staging: Path, target: Path, names: set[Path]) -> None:
    """Each name still leads to the bytes that it had, or nowhere if it is new."""
    (staging / _OLD).mkdir()
    _put_link(staging / _SWITCH, _OLD, staging)
    for name in sorted(names):
        path, kept = target / name, staging / _OLD / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.hardlink_to(path.resolve())
        _put_link(path, os.path.relpath(staging / _SWITCH / name, path.parent.resolve()), staging)


def _put_link(path: Path, destination: str, staging: Path) -> None:
    draft = staging / uuid.uuid4().hex
    draft.symlink_to(destination)
    draft.replace(path)


def _unlink_from(staging: Path) -> None:
    """Replace each link through the switch by the file that it leads to, if there is one."""
    if not (staging / _SWITCH).is_symlink():
        return
    target, chosen = staging.parent, (staging / _SWITCH).resolve()
    names = {*_files_in(staging / _OLD), *_files_in(staging / _NEW)}
    for name in sorted(name for name in names if _leads_to_staging(target / name, staging.name)):
        if (chosen / name).exists():
            (chosen / name).replace(target / name)
        else:
            (target / name).unlink()
    for made in {parent for name in names for parent in name.parents[:-1]}:
        with suppress(OSError):  # only a folder that was made for links is empty now
            (target / made).rmdir()


def _dismantle(staging: Path) -> None:
    _unlink_from(staging)
    shutil.rmtree(staging, ignore_errors=True)


def _move_files(source: Path, target: Path) -> None:
    for name in sorted(_files_in(source), key=lambda name: name == Path(CONFIG)):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(target / name)  # with the config, last, it becomes a checkpoint


def _files_in(folder: Path) -> list[Path]:
    return [path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir()]
