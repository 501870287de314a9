"""Having transformers or diffusers load a model whose weights stay in their files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from bitlathe.compat import replaced_in_this_thread
from bitlathe.compat.diffusers import FILE_READER
from bitlathe.compat.transformers_loading import FILE_OPENER
from bitlathe.models.checkpoints.deferred import defer
from bitlathe.models.checkpoints.tensor_files import stored_in

_READERS = {"transformers": FILE_OPENER, "diffusers": FILE_READER}


class _OpenFile(dict[str, Tensor]):
    """Serves as what `safe_open` returns, and as what `load_file` does."""

    get_slice = get_tensor = dict.__getitem__
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __enter__(self) -> "_OpenFile":
        return self

    def __exit__(self, *_: object) -> None:
        pass


@contextmanager
def deferring(library: str) -> Iterator[list[Path]]:
    """Yields the safetensors files that get opened. Any other file is read as usual.

    Neither library has a hook for reading, so the function that it reads with is replaced.
    """
    files: list[Path] = []

    def open_file(name: str, *_: Any, **__: Any) -> _OpenFile:
        files.append(Path(name))
        return _OpenFile({key: defer(stored) for key, stored in stored_in(Path(name)).items()})

    with replaced_in_this_thread(_READERS[library], open_file, "the whole model is read at once"):
        yield files
