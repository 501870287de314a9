"""Where a pretrained model comes from: a folder, or else a name on the Hugging Face hub."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitlathe.integrations import hub
from bitlathe.integrations.importers import TRANSLATORS, gguf
from bitlathe.models.checkpoints import folders


@dataclass(frozen=True)
class Source:
    name: str
    config: dict[str, Any]
    trust_remote_code: bool = False

    @classmethod
    def find(cls, name: str, trust_remote_code: bool = False) -> "Source":
        """Read the model's configuration, and none of its weights."""
        if hub.names_gguf_file(name):
            name = str(hub.fetch(name))
        if gguf.is_gguf(Path(name)):
            return cls(name, {"quantization_config": {"quant_method": "gguf"}})
        path = hub.config_of(name) if hub.is_name(name) else _local_config(Path(name))
        return cls(name, folders.config_with_settings(path.parent), trust_remote_code)

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()

    @property
    def is_checkpoint(self) -> bool:
        """Whether it is quantized in a way that bitlathe reads."""
        return self.quantized_by in (folders.METHOD, *TRANSLATORS)

    @property
    def is_imported(self) -> bool:
        return self.quantized_by in TRANSLATORS

    @property
    def quantized_by(self) -> str | None:
        return folders.quantized_by(self.config)

    def require_float(self) -> None:
        if self.quantized_by:
            raise ValueError(
                f"{self.name} is already quantized, by {self.quantized_by}; name the float model"
            )

    def file(self, name: str) -> Path | None:
        """One of the model's files, downloaded if need be; None if it has no such file."""
        if not self.is_folder:
            return hub.download(self.name, name)
        path = Path(self.name, name)
        return path if path.is_file() else None


def _local_config(folder: Path) -> Path:
    if not folder.exists():
        kind = "file" if folder.suffix == ".gguf" else "folder"
        raise FileNotFoundError(f"model not found: there is no {kind} {folder}")
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; name the folder that holds the model")
    folders.require_finished(folder)
    if (folder / folders.CONFIG).is_file():
        return folder / folders.CONFIG
    if parts := sorted(str(config.parent) for config in folder.glob("*/config.json")):
        raise FileNotFoundError(f"{folder} holds no model itself; name one of {', '.join(parts)}")
    if files := sorted(map(str, folder.glob("*.gguf"))):
        raise FileNotFoundError(f"{folder} has no config.json; name one of {', '.join(files)}")
    raise FileNotFoundError(f"{folder} holds no model: it has no config.json")
