"""A checkpoint's folder: its config, and the names of its files."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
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
JOB_STAGING = f"{STAGING}job"  # inside a folder that is being written shard by shard
JOB = f"{JOB_STAGING}/job.json"  # what is being written there
# Files in which other quantizers keep their settings, and whose they are if they do not say.
SETTINGS_FILES = {
    "quantization_config.json": {},
    "quantize_config.json": {"quant_method": "gptq"},
    "quant_config.json": {"quant_method": "awq"},
}

# Building a model takes time and memory for each of these, before any tensor could contradict it.
_LARGEST_COUNTS = {
    re.compile(r"(.*_)?(layers|blocks|stages|depths?)|(n|num)_layer|layers_per_\w+"): 4096,
    re.compile(r"(n|num)_(\w+_)?(experts|labels)"): 1 << 20,
}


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
    if (folder / JOB_STAGING).is_dir() and not (folder / CONFIG).is_file():
        raise ValueError(f"{folder} is unfinished; repeat the `bitlathe quantize` that began it")


def read_config(folder: Path) -> dict[str, Any]:
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file; name the folder that holds the checkpoint")
    if not folder.is_dir():
        raise FileNotFoundError(
            f"there is no {'file' if folder.suffix == '.gguf' else 'folder'} {folder}"
        )
    require_finished(folder)
    if not (folder / CONFIG).is_file():
        raise ValueError(f"{folder} is not a bitlathe checkpoint: it has no {CONFIG}")
    config = read_json(folder / CONFIG)
    fields = config.get("quantization_config")
    if not isinstance(fields, dict) or fields.get("quant_method") != METHOD:
        raise ValueError(f"{folder} is not a bitlathe checkpoint: its {CONFIG} does not say so")
    return config


def config_with_settings(folder: Path) -> dict[str, Any]:
    """The config of any model, with its quantizer's settings. It is empty if there is none."""
    config = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    for name, implied in SETTINGS_FILES.items():
        if quantized_by(config) != METHOD and (folder / name).is_file():
            embedded = config["quantization_config"] if quantized_by(config) else {}
            config["quantization_config"] = implied | embedded | read_json(folder / name)
    require_plausible(config)
    return config


def quantized_by(config: Mapping[str, Any]) -> str | None:
    settings = config.get("quantization_config")
    if not isinstance(settings, Mapping) or not settings:
        return None
    return str(settings.get("quant_method", "another library"))


def require_plausible(config: Mapping[str, Any]) -> None:
    """Refuse a config that asks for more layers than any model has, at any depth of nesting."""
    pending = list(config.items())
    while pending:
        key, value = pending.pop()
        if isinstance(value, Mapping):
            pending += value.items()
        elif isinstance(value, list | tuple):
            pending += ((key, entry) for entry in value)
        elif isinstance(value, int):
            for pattern, most in _LARGEST_COUNTS.items():
                if value > most and pattern.fullmatch(str(key)):
                    raise ValueError(f"the config has {key} = {value:,}; the limit is {most:,}")


def add_to_config(folder: Path, **fields: object) -> None:
    """Add them to the `quantization_config` of a checkpoint that is being written."""
    config = read_json(folder / CONFIG)
    config["quantization_config"] |= fields
    write_json(folder / CONFIG, config)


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


def weight_files_and_index(folder: Path) -> list[Path]:
    """All that a save replaces. Of a damaged checkpoint, those that can be told to be its own."""
    found = []
    for name in WEIGHT_NAMES:
        index = folder / f"{name}.index.json"
        found += [folder / name, index]
        with suppress(OSError, ValueError):
            found += _named_shards(index)
    return [path for path in found if path.is_file()]


def _shards(index: Path) -> list[Path]:
    for shard in (shards := _named_shards(index)):
        if not shard.is_file():
            raise FileNotFoundError(f"{index} names {shard.name!r}, which is missing")
    return shards


def _named_shards(index: Path) -> list[Path]:
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not names:
        raise ValueError(f"{index} is damaged: it has no weight_map")
    for name in names.values():
        if not isinstance(name, str) or Path(name).name != name or "\\" in name:
            raise ValueError(f"{index} names {name!r}, which is outside its folder")
        if not name.endswith(".safetensors"):
            raise ValueError(f"{index} names {name!r}; only safetensors files are read")
    return [index.parent / name for name in sorted(set(names.values()))]


def write_json(path: Path, fields: Mapping[str, Any]) -> Path:
    with path.open("w") as file:
        file.write(json.dumps(fields, indent=2) + "\n")
        file.flush()
        os.fsync(file.fileno())
    return path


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
