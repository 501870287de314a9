"""A GGUF file's metadata, and where its tensors lie.

    "GGUF" | version | counts | metadata | a description of each tensor | padding | their data

The `gguf` package's reader builds an array for every token, which takes seconds, and trusts every
count, so that a damaged one exhausts the memory. This one skips lists and checks each count first.
"""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitlathe.integrations.extras import require
from bitlathe.models.checkpoints.tensor_files import Stored

SPLIT = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")

_MAGIC = b"GGUF"
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _LIST = 8, 9
_MOST_ENTRIES = 1 << 16  # of metadata, and tensors
_LONGEST_LIST = 1 << 22
_LONGEST_STRING = 1 << 26
_MOST_AXES = 4


@dataclass(frozen=True)
class GgufTensor:
    type: str  # such as "Q4_K"
    shape: tuple[int, ...]  # in torch's order
    data: Stored  # uint8, with each row's blocks along the last axis

    def bytes(self) -> Tensor:
        return self.data.mapped()


@dataclass(frozen=True)
class Container:
    path: Path  # of the first file, which has the metadata
    metadata: dict[str, Any]  # a list stands as the `range` of its indices
    tensors: dict[str, GgufTensor]


def is_gguf(path: Path) -> bool:
    if path.suffix.lower() == ".gguf" or not path.is_file():
        return path.is_file()
    with path.open("rb") as file:  # Ollama names its files by their hash
        return file.read(len(_MAGIC)) == _MAGIC


def open_container(path: Path) -> Container:
    """Any file of a series stands for all of it."""
    paths = [path]
    if split := SPLIT.fullmatch(path.name):
        numbers = range(1, int(split["count"]) + 1)
        names = (f"{split['stem']}-{number:05}-of-{split['count']}.gguf" for number in numbers)
        paths = [path.with_name(name) for name in names] or paths
    for part in paths:
        if not part.is_file():
            raise FileNotFoundError(
                f"{part} is missing: the model is split into {len(paths)} files"
            )
    parts = [_read(part) for part in paths]
    if (count := parts[0].metadata.get("split.count") or 1) != len(parts):
        raise ValueError(f"{path} is one of {count} files, whose names end in -00001-of-NNNNN.gguf")
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    return Container(paths[0], parts[0].metadata, tensors)


def _read(path: Path) -> Container:
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise ValueError(f"{path} is not a GGUF file")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _Parser(path, data).container()
            except (OverflowError, struct.error) as error:
                raise ValueError(
                    f"{path} is damaged or cut short: its metadata runs past its end"
                ) from error
            except ValueError as error:
                raise ValueError(f"{path} is damaged or cut short: {error}") from error


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._at = path, data, len(_MAGIC)

    def container(self) -> Container:
        if (version := self._number("I")) not in (2, 3):
            raise ValueError(f"its version is {version}; bitlathe reads 2 and 3, little-endian")
        tensors, entries = (self._count("Q", _MOST_ENTRIES) for _ in range(2))
        metadata = {self._string(): self._value() for _ in range(entries)}
        described = [self._description() for _ in range(tensors)]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1:
            raise ValueError(f"its alignment is {alignment!r}")
        start = self._at + -self._at % alignment
        found = {name: self._tensor(name, start, *rest) for name, *rest in described}
        if len(found) < tensors or sum(t.data.nbytes for t in found.values()) > len(self._data):
            raise ValueError("its tensors overlap")
        return Container(self._path, metadata, found)

    def _description(self) -> tuple[str, tuple[int, ...], int, int]:
        name, axes = self._string(), self._count("I", _MOST_AXES)
        shape = tuple(reversed([self._number("Q") for _ in range(axes)]))
        return name, shape, self._number("I"), self._number("Q")

    def _tensor(self, name: str, start: int, *description: Any) -> GgufTensor:
        gguf, (shape, type_number, offset) = require("gguf", "hf"), description
        kind = gguf.GGMLQuantizationType(type_number)
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        if not shape or not math.prod(shape) or shape[-1] % weights:
            raise ValueError(f"{name} cannot be {list(shape)} in {kind.name}")
        in_bytes = (*shape[:-1], shape[-1] // weights * size)
        data = Stored(torch.uint8, in_bytes, self._path, start + offset)
        if data.start + data.nbytes > len(self._data):
            raise ValueError(f"{name} lies past its end")
        return GgufTensor(kind.name, shape, data)

    def _value(self) -> Any:
        kind = self._number("I")
        if kind != _LIST:
            return self._string() if kind == _STRING else self._number(self._code(kind))
        kind, count = self._number("I"), self._count("Q", _LONGEST_LIST)
        if kind != _STRING:
            self._at += count * struct.calcsize(f"<{self._code(kind)}")
            return range(count)
        data, at, length_at = self._data, self._at, struct.Struct("<Q").unpack_from
        for _ in range(count):
            at += 8 + length_at(data, at)[0]
        self._at = at
        return range(count)

    def _code(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise ValueError(f"it has metadata of the unknown type {kind}")
        return _SCALARS[kind]

    def _string(self) -> str:
        length = self._count("Q", _LONGEST_STRING)
        text: bytes = self._number(f"{length}s")
        return text.decode()

    def _count(self, code: str, most: int) -> int:
        count: int = self._number(code)
        if count > most:
            raise ValueError(f"it has a count of {count:,} where the limit is {most:,}")
        return count

    def _number(self, code: str) -> Any:
        (value,) = struct.unpack_from(f"<{code}", self._data, self._at)
        self._at += struct.calcsize(f"<{code}")
        return value
