"""safetensors files, a tensor at a time.

The library maps a file whole, so every page that was ever read counts as resident until the file
is closed, and it writes only what is all in memory at once. This does neither.
"""

import json
import math
import mmap
import os
import struct
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from bitlathe.formats.canonical import Header, serialize
from bitlathe.formats.checksum import Checksum, bytes_of
from bitlathe.formats.weights import Coded
from bitlathe.models.checkpoints import checksums
from bitlathe.ops._checksum import checksum

_LENGTH = struct.Struct("<Q")
_DTYPES = {
    "BOOL": torch.bool,
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


@dataclass(frozen=True)
class Entry:
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def verify(self) -> None:
        """Against its checksum, if it has one."""


@dataclass(frozen=True)
class Stored(Entry):
    file: Path
    start: int
    name: str = ""
    checksum: int | None = None

    def mapped(self) -> Tensor:
        """Only the pages that are touched are read, and they go when the tensor does.

        Until then it holds a file descriptor, so copy whatever is to be kept.
        """
        if not self.nbytes:
            return torch.empty(self.shape, dtype=self.dtype)
        lead = self.start % mmap.ALLOCATIONGRANULARITY
        with self.file.open("rb") as file:
            pages = mmap.mmap(
                file.fileno(), lead + self.nbytes, access=mmap.ACCESS_COPY, offset=self.start - lead
            )
        data = torch.frombuffer(pages, dtype=torch.uint8, offset=lead)
        aligned = data.clone() if lead % self.dtype.itemsize else data
        return aligned.view(self.dtype).view(self.shape)

    def verify(self) -> None:
        if self.checksum is not None and self.checksum != checksum(self.mapped()):
            raise ValueError(f"{self.file} is damaged: {self.name} does not match its checksum")


@dataclass(frozen=True)
class Held(Entry):
    """A tensor in memory that stands in for a stored one."""

    tensor: Tensor

    @classmethod
    def of(cls, tensor: Tensor) -> "Held":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.detach())

    def mapped(self) -> Tensor:
        return self.tensor


@dataclass(frozen=True)
class Computed(Entry):
    """A tensor that is made from another quantizer's when it is needed."""

    mapped: Callable[[], Tensor]


@dataclass(frozen=True)
class Converted(Entry):
    """Likewise, a quantized weight. It can be packed without first becoming canonical bytes."""

    make: Callable[[], tuple[Header, Coded]]

    def mapped(self) -> Tensor:
        return serialize(*self.make())


Readable = Stored | Held | Computed | Converted


@dataclass(frozen=True)
class Pending(Entry):
    chunks: Callable[[], Iterable[Tensor]]  # their bytes, one after another, are the tensor's


def stored_in(*files: Path) -> dict[str, Stored]:
    """Where each tensor is. Only the headers are read."""
    found = {}
    for path in files:
        try:
            with safe_open(path, framework="np"):  # this checks every size and offset
                header, start = _read_header(path)
            listed = checksums.from_metadata(header.pop("__metadata__", None) or {})
        except (SafetensorError, ValueError) as error:
            raise ValueError(f"{path} is damaged or cut short: {error}") from error
        for key, fields in header.items():
            if fields["dtype"] not in _DTYPES:
                raise ValueError(f"{path} holds {key} as {fields['dtype']}, which is not supported")
            dtype, offset = _DTYPES[fields["dtype"]], start + fields["data_offsets"][0]
            found[key] = Stored(dtype, tuple(fields["shape"]), path, offset, key, listed.get(key))
    return found


def write_tensors(path: Path, tensors: Mapping[str, Pending]) -> None:
    """Write them as they are made, and flush the file to the disk."""
    keys = sorted(tensors, key=lambda key: -tensors[key].dtype.itemsize)  # so each is aligned
    entries, end = {}, 0
    for key in keys:
        tensor = tensors[key]
        offsets = end, (end := end + tensor.nbytes)
        entries[key] = {
            "dtype": _NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
    sums = dict.fromkeys(keys, 0)

    def opening() -> bytes:
        text = _encoded({"__metadata__": {"format": "pt", **checksums.as_metadata(sums)}} | entries)
        text += b" " * (-len(text) % 8)
        return _LENGTH.pack(len(text)) + text

    with path.open("wb") as file:
        file.write(opening())
        for key in keys:
            summed = Checksum()
            for chunk in tensors[key].chunks():
                summed.add(chunk)
                file.write(bytes_of(chunk))
            sums[key] = summed.finish()
        file.seek(0)
        file.write(opening())  # now with the checksums
        file.flush()
        os.fsync(file.fileno())


def sort_metadata(path: Path) -> None:
    """The library writes it in a random order, so that equal models would give unequal files."""
    header, start = _read_header(path)
    header["__metadata__"] = dict(sorted(header.get("__metadata__", {}).items()))
    text, room = _encoded(header), start - _LENGTH.size
    if len(text) <= room:
        with path.open("r+b") as file:
            file.seek(_LENGTH.size)
            file.write(text.ljust(room))


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    """With the offset at which the tensors start."""
    with path.open("rb") as file:
        (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
        return json.loads(file.read(length)), _LENGTH.size + length


def _encoded(header: Mapping[str, Any]) -> bytes:
    return json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
