"""Where a pretrained model comes from: a folder, or else a name on the Hugging Face hub."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitlathe.integrations.extras import require
from bitlathe.integrations.sdnq import checkpoint as sdnq
from bitlathe.models.checkpoints.folders import METHOD, read_json, require_finished

_SENTENCE_MODULES = "modules.json"
_SENTENCE_SETTINGS = ("sentence_bert_config.json", "config_sentence_transformers.json")


@dataclass(frozen=True)
class Source:
    name: str
    config: dict[str, Any]
    trust_remote_code: bool = False

    @classmethod
    def find(cls, name: str, trust_remote_code: bool = False) -> "Source":
        """Read the model's configuration, and none of its weights."""
        path = _local_config(Path(name)) if _is_path(name) else _hub_config(name)
        config = read_json(path)
        if (settings := path.with_name(sdnq.SETTINGS)).is_file():
            config.setdefault("quantization_config", read_json(settings))
        return cls(name, config, trust_remote_code)

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()

    @property
    def is_checkpoint(self) -> bool:
        """Whether it is quantized in a way that bitlathe reads."""
        return self.quantized_by == METHOD or (self.is_folder and self.quantized_by == sdnq.METHOD)

    @property
    def quantized_by(self) -> str | None:
        settings = self.config.get("quantization_config")
        return settings.get("quant_method", "another library") if settings else None

    def require_float(self) -> None:
        if self.quantized_by:
            raise ValueError(
                f"{self.name} is already quantized, by {self.quantized_by}; name the float model"
            )

    def file(self, name: str) -> Path | None:
        """One of the model's files, downloaded if need be; None if it has no such file."""
        if self.is_folder:
            path = Path(self.name, name)
            return path if path.is_file() else None
        try:
            return Path(require("huggingface_hub", "hf").hf_hub_download(self.name, name))
        except (OSError, require("huggingface_hub.errors", "hf").EntryNotFoundError):
            return None


@dataclass(frozen=True)
class SentenceModules:
    """The pooling and projection of a sentence-transformers model.

    Without their files, that library would silently use mean pooling.
    """

    source: Source

    def save_pretrained(self, folder: str | Path) -> None:
        listing = self.source.file(_SENTENCE_MODULES)
        if listing is None:
            return
        parts = {Path(module["path"]).name for module in json.loads(listing.read_bytes())}
        names = [
            f"{part}/{file}"
            for part in parts - {"", ".."}
            for file in ("config.json", "model.safetensors", "pytorch_model.bin")
        ]
        for name in (_SENTENCE_MODULES, *_SENTENCE_SETTINGS, *names):
            if found := self.source.file(name):
                Path(folder, name).parent.mkdir(exist_ok=True)
                shutil.copyfile(found, Path(folder, name))


def _is_path(name: str) -> bool:
    """A hub name is `model` or `owner/model`."""
    path = Path(name)
    return path.exists() or path.is_absolute() or name[0] in ".~" or name.count("/") > 1


def _local_config(folder: Path) -> Path:
    if not folder.exists():
        raise FileNotFoundError(f"model not found: there is no folder {folder}")
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; name the folder that holds the model")
    require_finished(folder)
    if (folder / "config.json").is_file():
        return folder / "config.json"
    if parts := sorted(str(config.parent) for config in folder.glob("*/config.json")):
        raise FileNotFoundError(f"{folder} holds no model itself; name one of {', '.join(parts)}")
    raise FileNotFoundError(f"{folder} holds no model: it has no config.json")


def _hub_config(name: str) -> Path:
    hub, errors = require("huggingface_hub", "hf"), require("huggingface_hub.errors", "hf")
    causes = {  # the first match wins
        errors.HFValidationError: "it is not a valid hub name",
        errors.GatedRepoError: "the hub needs you to accept its terms and run `hf auth login`",
        errors.RepositoryNotFoundError: "the hub has no public model of that name",
        errors.LocalEntryNotFoundError: "it is neither in the hub's cache nor could be downloaded",
        errors.EntryNotFoundError: "the hub has no config.json under that name",
        errors.HfHubHTTPError: "the hub refused the request",
    }
    try:
        return Path(hub.hf_hub_download(name, "config.json"))
    except tuple(causes) as error:
        cause = next(text for kind, text in causes.items() if isinstance(error, kind))
        raise FileNotFoundError(f"model not found: {name} is not a folder, and {cause}") from error
