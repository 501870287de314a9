"""A checkpoint's folder: writing one atomically, and finding the files of one that exists."""

import ctypes
import json
import os
import shutil
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bitlathe.models.recipe import Recipe

Folder = str | os.PathLike[str]

METHOD = "bitlathe"
FORMAT_VERSION = 1
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
_WEIGHT_NAMES = (WEIGHTS, "diffusion_pytorch_model.safetensors")
_LARGEST_JSON = 100 << 20
_STAGING = ".bitlathe-partial-"
WORKSHOP = f"{_STAGING}job"  # inside a folder that is being written shard by shard


def quantization_config(recipe: Recipe) -> dict[str, Any]:
    return {"quant_method": METHOD, "format_version": FORMAT_VERSION, **recipe.to_json()}


def recipe_in(fields: Mapping[str, Any]) -> Recipe:
    """The inverse of `quantization_config`."""
    version = fields.get("format_version")
    if type(version) is not int or version < 1:
        raise ValueError(f"the quantization config is damaged: its format version is {version!r}")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"the checkpoint has format version {version}, newer than the {FORMAT_VERSION} that "
            "this bitlathe reads; upgrade bitlathe"
        )
    return Recipe.from_json(fields)


def read_config(folder: Path) -> dict[str, Any]:
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no folder {folder}")
    if not (folder / CONFIG).is_file() and (folder / WORKSHOP).is_dir():
        raise ValueError(f"{folder} is unfinished; repeat the `bitlathe quantize` that began it")
    if not (folder / CONFIG).is_file():
        raise ValueError(f"{folder} is not a bitlathe checkpoint: it has no {CONFIG}")
    config = read_json(folder / CONFIG)
    fields = config.get("quantization_config")
    if not isinstance(fields, dict) or fields.get("quant_method") != METHOD:
        raise ValueError(f"{folder} is not a bitlathe checkpoint: its {CONFIG} does not say so")
    return config


def is_checkpoint(folder: Folder) -> bool:
    try:
        read_config(Path(folder))
    except (OSError, ValueError):
        return False
    return True


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files of a checkpoint, whole or sharded."""
    for name in _WEIGHT_NAMES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return _shards(index)
    raise FileNotFoundError(f"{folder} has no {WEIGHTS}; only safetensors files are read")


def _shards(index: Path) -> list[Path]:
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not names:
        raise ValueError(f"{index} is damaged: it has no weight_map")
    for name in names.values():
        if not isinstance(name, str) or Path(name).name != name or "\\" in name:
            raise ValueError(f"{index} names {name!r}, which is outside its folder")
        if not name.endswith(".safetensors"):
            raise ValueError(f"{index} names {name!r}; only safetensors files are read")
        if not (index.parent / name).is_file():
            raise FileNotFoundError(f"{index} names {name!r}, which is missing")
    return [index.parent / name for name in sorted(set(names.values()))]


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _LARGEST_JSON:
        raise ValueError(f"{path} is larger than the limit of {_LARGEST_JSON >> 20} MiB")
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if not isinstance(fields, dict):
        raise ValueError(f"{path} is damaged: it is not a JSON object")
    return fields


def require_empty(folder: Folder) -> None:
    """Refuse a path that is neither missing nor an empty folder."""
    path = Path(folder)
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"{path} is a file, not a folder")
    if path.exists() and _contents(path):
        raise FileExistsError(f"the folder {path} is not empty")


def _contents(folder: Path) -> list[Path]:
    """What a killed save left behind does not count."""
    return [path for path in folder.iterdir() if not path.name.startswith(_STAGING)]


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
    staging = (target if filling else target.parent) / f"{_STAGING}{uuid.uuid4().hex}"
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
    stems = tuple(f"{name.removesuffix('.safetensors')}-" for name in _WEIGHT_NAMES)
    for path in _contents(old):
        shard = path.name.startswith(stems) and "-of-" in path.name
        weights = shard or path.name.removesuffix(".index.json") in _WEIGHT_NAMES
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
