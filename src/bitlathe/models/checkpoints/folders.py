"""A checkpoint's folder: its config, and the names of its files."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitlathe.formats.canonical import VERSION
from bitlathe.models.recipe import Recipe

Folder = str | os.PathLike[str]

METHOD = "bitlathe"
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHT_NAMES = (WEIGHTS, "diffusion_pytorch_model.safetensors")
_LARGEST_JSON = 100 << 20
STAGING = ".bitlathe-partial-"
WORKSHOP = f"{STAGING}job"  # inside a folder that is being written shard by shard
JOB = f"{WORKSHOP}/job.json"  # what is being written there


def quantization_config(recipe: Recipe) -> dict[str, Any]:
    return {"quant_method": METHOD, "format_version": VERSION, **recipe.to_json()}


def recipe_in(fields: Mapping[str, Any]) -> Recipe:
    """The inverse of `quantization_config`."""
    version = fields.get("format_version")
    if type(version) is not int or version < 1:
        raise ValueError(f"the quantization config is damaged: its format version is {version!r}")
    if version > VERSION:
        raise ValueError(
            f"the checkpoint has format version {version}, newer than the {VERSION} that "
            "this bitlathe reads; upgrade bitlathe"
        )
    return Recipe.from_json(fields)


def require_finished(folder: Path) -> None:
    if (folder / WORKSHOP).is_dir() and not (folder / CONFIG).is_file():
        raise ValueError(f"{folder} is unfinished; repeat the `bitlathe quantize` that began it")


def read_config(folder: Path) -> dict[str, Any]:
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file; name the folder that holds the checkpoint")
    if not folder.is_dir():
        raise FileNotFoundError(
            f"there is no folder {folder} (for a hub name, use from_pretrained)"
        )
    require_finished(folder)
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
    for name in WEIGHT_NAMES:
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
        raise ValueError(f"{path} is damaged: it is not valid JSON ({error})") from error
    if not isinstance(fields, dict):
        raise ValueError(f"{path} is damaged: it is not a JSON object")
    return fields
