"""Having transformers or diffusers load a model whose weights stay in their files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import Tensor

from bitlathe.models.checkpoints.deferred import defer
from bitlathe.models.checkpoints.tensor_files import stored_in


class _OpenFile(dict[str, Tensor]):
    """Serves as what `safe_open` returns, and as what `load_file` does."""

    get_slice = get_tensor = dict.__getitem__
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __enter__(self) -> "_OpenFile":
        return self

    def __exit__(self, *_: object) -> None:
        pass


_READERS = {
    "transformers": "transformers.modeling_utils.safe_open",
    "diffusers": "safetensors.torch.load_file",
}


@contextmanager
def deferring(library: str) -> Iterator[list[Path]]:
    """Yields the safetensors files that get opened. Any other file is read as usual.

    Neither library has a hook for reading, so this replaces a function for the whole process.
    """
    files: list[Path] = []

    def open_file(name: str, *_: Any, **__: Any) -> _OpenFile:
        files.append(Path(name))
        return _OpenFile({key: defer(stored) for key, stored in stored_in(Path(name)).items()})

    with patch(_READERS[library], open_file):
        yield files
