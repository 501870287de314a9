"""Importing what only an extra installs."""

import importlib
import json
from importlib import metadata
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname


class MissingExtra(ImportError):
    """An optional package is not installed. The message gives the command that installs it."""


def require(package: str, extra: str | None) -> Any:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        if extra is None:
            name = package.replace("_", "-")
            raise MissingExtra(f"{error.name} is not installed: pip install {name}") from error
        raise MissingExtra(
            f"{error.name} is not installed; add the '{extra}' extra: {install_command(extra)}"
        ) from error


def install_command(extra: str) -> str:
    """The command names the place that this copy came from, such as a clone."""
    try:
        origin = json.loads(metadata.distribution("bitlathe").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        origin = {}
    if vcs := origin.get("vcs_info"):
        return f'pip install "bitlathe[{extra}] @ {vcs["vcs"]}+{origin["url"]}@{vcs["commit_id"]}"'
    url = urlparse(origin.get("url", "file:///path/to/bitlathe"))
    if url.scheme != "file":
        return f'pip install "bitlathe[{extra}] @ {url.geturl()}"'
    editable = "-e " if origin.get("dir_info", {}).get("editable") else ""
    return f'pip install {editable}"{url2pathname(url.path)}[{extra}]"'
