"""The checksum of stored bytes, which takes no longer than reading them from memory.

The bytes, padded with zeros, are a table of little-endian 64-bit words with 512 in a row. Each row
and each column is summed modulo 2**64, and the checksum is the CRC-32 of the row sums followed by
the column sums. A changed word changes a sum of each kind, and a moved page the order of the row
sums. Adding is several times faster than a CRC of all the bytes would be.
"""

import zlib
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_WORD = np.dtype("<u8")
ROW_WORDS = 512
ROW_BYTES = ROW_WORDS * _WORD.itemsize
_ROWS_AT_ONCE = 64  # so that the second sum finds them in the cache


class Checksum:
    """Of bytes that come in chunks of any size."""

    def __init__(self) -> None:
        self._crc = 0  # of the row sums so far
        self._columns = np.zeros(ROW_WORDS, _WORD)
        self._partial_row = b""

    def add(self, chunk: Tensor) -> None:
        data = bytes_of(chunk)
        if self._partial_row:
            room = ROW_BYTES - len(self._partial_row)
            self._partial_row += data[:room].tobytes()
            if len(data) < room:
                return
            self._add_rows(self._partial_row)
            data = data[room:]
        whole = len(data) - len(data) % ROW_BYTES
        self._add_rows(data[:whole])
        self._partial_row = data[whole:].tobytes()

    def add_sums(self, of_rows: NDArray[np.uint64], of_columns: NDArray[np.uint64]) -> None:
        """In place of whole rows of bytes."""
        self._crc = zlib.crc32(of_rows.data, self._crc)
        self._columns += of_columns

    def finish(self) -> int:
        if self._partial_row:
            self._add_rows(self._partial_row.ljust(ROW_BYTES, b"\0"))
        return zlib.crc32(self._columns.data, self._crc)

    def _add_rows(self, data: bytes | memoryview) -> None:
        rows = np.frombuffer(data, _WORD).reshape(-1, ROW_WORDS)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            band = rows[start : start + _ROWS_AT_ONCE]
            self.add_sums(band.sum(axis=1), band.sum(axis=0))


def checksum_of(chunks: Iterable[Tensor]) -> int:
    checksum = Checksum()
    for chunk in chunks:
        checksum.add(chunk)
    return checksum.finish()


def bytes_of(tensor: Tensor) -> memoryview:
    """As a file holds them."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    return flat.as_strided([len(flat)], [1]).view(torch.uint8).numpy().data
