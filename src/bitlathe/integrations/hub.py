"""Files on the Hugging Face hub, and telling a file that is absent from a request that failed."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

from bitlathe.integrations.extras import require
from bitlathe.integrations.importers.gguf import SPLIT
from bitlathe.models.checkpoints import folders
from bitlathe.models.checkpoints.folders import Folder

_CHECKPOINT_FILES = ["*.json", "*.safetensors", "*.py", "*.txt", "*.model", "*.jinja"]
_GGUF_FILE = re.compile(r"(\w[\w.-]*/[\w.-]+)/(.+\.gguf)")


def is_name(name: Folder) -> bool:
    """A hub name is `model` or `owner/model`. A file or folder of that name comes first."""
    if not isinstance(name, str) or not name:
        return False
    path = Path(name)
    if path.suffix == ".gguf":
        return False
    return not (path.exists() or path.is_absolute() or name[0] in ".~" or name.count("/") > 1)


def names_gguf_file(name: Folder) -> bool:
    """Such as `owner/model/file.gguf`, where there is no folder `owner`."""
    is_like = isinstance(name, str) and _GGUF_FILE.fullmatch(name)
    return bool(is_like) and not Path(Path(name).parts[0]).exists()


def fetch(name: Folder) -> Path:
    """The path of a checkpoint, which is downloaded if it is named on the hub."""
    if names_gguf_file(name):
        return _fetch_gguf(*_GGUF_FILE.fullmatch(str(name)).groups())  # type: ignore[union-attr]
    if not is_name(name):
        return Path(name)
    if not folders.quantized_by(folders.read_json(config_of(str(name)))):
        raise ValueError(f"{name} is not quantized; load it with its library, then quantize it")
    with _explaining(str(name)):
        return Path(_client().snapshot_download(name, allow_patterns=_CHECKPOINT_FILES))


def _fetch_gguf(repository: str, file: str) -> Path:
    """With the other files of its series, if it is split."""
    pattern = (
        f"{split['stem']}-*-of-{split['count']}.gguf" if (split := SPLIT.fullmatch(file)) else file
    )
    with _explaining(repository):
        path = Path(_client().snapshot_download(repository, allow_patterns=[pattern]), file)
    if not path.is_file():
        raise FileNotFoundError(f"model not found: {repository} has no file {file}")
    return path


def config_of(name: str) -> Path:
    with _explaining(name):
        return Path(_client().hf_hub_download(name, folders.CONFIG))


def download(name: str, file: str) -> Path | None:
    """None only if the hub has said that there is no such file. Other failures raise OSError."""
    client, errors = _client(), _errors()
    try:
        return Path(client.hf_hub_download(name, file))
    except errors.LocalEntryNotFoundError as error:
        # A mirror says so with a bare 404, and offline the client's cache remembers it.
        refusal = getattr(error.__cause__, "response", None)
        if refusal is not None and refusal.status_code == HTTPStatus.NOT_FOUND:
            return None
        if client.try_to_load_from_cache(name, file) is not None:
            return None
        raise ConnectionError(f"{file} of {name} could not be downloaded") from error
    except errors.EntryNotFoundError:
        return None


def files_of(name: str) -> list[str] | None:
    """None if the hub cannot be asked."""
    try:
        return list(_client().list_repo_files(name))
    except Exception:  # the errors of its HTTP library come through, and that library changes
        return None


def is_offline() -> bool:
    return bool(require("huggingface_hub.constants", "hf").HF_HUB_OFFLINE)


def _client() -> Any:
    return require("huggingface_hub", "hf")


def _errors() -> Any:
    return require("huggingface_hub.errors", "hf")


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        errors = _errors()
    except ImportError as error:
        raise FileNotFoundError(f"there is no folder {name}; for the hub, {error}") from error
    causes = {  # the first match wins
        errors.HFValidationError: "it is not a valid hub name",
        errors.GatedRepoError: "the hub needs you to accept its terms and run `hf auth login`",
        errors.RepositoryNotFoundError: "the hub has no public model of that name",
        errors.LocalEntryNotFoundError: "it is neither in the hub's cache nor could be downloaded",
        errors.EntryNotFoundError: "the hub has no config.json under that name",
        errors.HfHubHTTPError: "the hub refused the request",
    }
    try:
        yield
    except tuple(causes) as error:
        cause = next(text for kind, text in causes.items() if isinstance(error, kind))
        raise FileNotFoundError(f"model not found: {name} is not a folder, and {cause}") from error
