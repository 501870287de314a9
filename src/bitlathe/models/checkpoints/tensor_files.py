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

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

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


@dataclass(frozen=True)
class Stored(Entry):
    file: Path
    start: int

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


@dataclass(frozen=True)
class Held(Entry):
    """A tensor in memory that stands in for a stored one."""

    tensor: Tensor

    def mapped(self) -> Tensor:
        return self.tensor


Readable = Stored | Held


@dataclass(frozen=True)
class Pending(Entry):
    chunks: Callable[[], Iterable[Tensor]]  # their bytes, one after another, are the tensor's


def stored_in(*files: Path) -> dict[str, Stored]:
    """Where each tensor is. Only the headers are read."""
    found = {}
    for path in files:
        try:  # this checks every size and offset against the file
            with safe_open(path, framework="np"), path.open("rb") as file:
                (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
                header = json.loads(file.read(length))
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged or cut short: {error}") from error
        header.pop("__metadata__", None)
        for key, fields in header.items():
            if fields["dtype"] not in _DTYPES:
                raise ValueError(f"{path} holds {key} as {fields['dtype']}, which is not supported")
            start = _LENGTH.size + length + fields["data_offsets"][0]
            found[key] = Stored(_DTYPES[fields["dtype"]], tuple(fields["shape"]), path, start)
    return found


def write_tensors(path: Path, tensors: Mapping[str, Pending]) -> None:
    """Write them as they are made, and flush the file to the disk."""
    keys = sorted(tensors, key=lambda key: -tensors[key].dtype.itemsize)  # so each is aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key in keys:
        tensor = tensors[key]
        offsets = end, (end := end + tensor.nbytes)
        header[key] = {
            "dtype": _NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(_LENGTH.pack(len(text)) + text)
        for key in keys:
            for chunk in tensors[key].chunks():
                file.write(chunk.contiguous().view(-1).view(torch.uint8).numpy().data)
        file.flush()
        os.fsync(file.fileno())
