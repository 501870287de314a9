"""How a KV cache lies in memory: in pages of 64 positions, ready to be multiplied.

A page holds those positions for several layers, one head after another. One head's part is

    key scales     [64] float32
    keys           [4 strips][depth / cell][16 positions][cell]
    value scales   [64] float32
    values         [64 / cell][value depth][cell]

A *cell* is what one lane of a multiplying instruction sums over: one float, or two integers. So
a query meets 16 keys at a time, and a softmax weight 16 columns of a value, and no sum ever has to
cross lanes. Depths are padded with zeros to whole strips.

Each key and each value has a scale of its own, so that none can overflow its type, and so that its
codes depend on nothing but itself.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bitlathe.formats.rotation import Rotation

PAGE = 64  # positions
STRIP = 16
SCALE_BYTES = PAGE * 4
# Added to a squared norm. A vector of zeros then has a scale too.
TINY = 1e-30

# Integer vectors are scaled to these Euclidean norms, which bounds every sum by Cauchy-Schwarz.
# A score is at most 32,000 squared. The 256 weights of a segment sum to at most 16 times their
# norm, so a weighted value is at most 16 * 16,000 * 8,000. Both stay under 2**31 after rounding.
QUERY_NORM = KEY_NORM = 32_000.0
WEIGHT_NORM, VALUE_NORM = 16_000.0, 8_000.0
SEGMENT = 256  # positions


@dataclass(frozen=True)
class CacheFormat:
    name: str
    dtype: torch.dtype
    order: float | None  # of the norm that scaling fixes: 2, infinity, or None for no scaling
    key_norm: float = KEY_NORM
    value_norm: float = VALUE_NORM
    rotates: bool = False  # keys have outlier columns, which would use up a short range

    @property
    def is_integer(self) -> bool:
        return not self.dtype.is_floating_point

    @property
    def cell(self) -> int:
        return 2 if self.is_integer else 1


CACHE_FORMATS = {
    each.name: each
    for each in (
        CacheFormat("float32", torch.float32, None),
        CacheFormat("float16", torch.float16, 2),
        CacheFormat("int16", torch.int16, 2),
        CacheFormat("int8", torch.int8, math.inf, 127.0, 127.0, rotates=True),
    )
}


class HeadParts(NamedTuple):
    """Views of a page, each with the heads first."""

    key_scales: Tensor  # [heads, positions]
    keys: Tensor  # [heads, strips, positions in a strip, cells, cell]
    value_scales: Tensor
    values: Tensor  # [heads, cells, cell, columns]


@dataclass(frozen=True)
class HeadLayout:
    """One head's part of a page."""

    format: CacheFormat
    depth: int
    value_depth: int

    @property
    def key_columns(self) -> int:
        unit = 2 * STRIP if self.format.rotates else STRIP
        return -(-self.depth // unit) * unit

    @property
    def value_columns(self) -> int:
        return -(-self.value_depth // STRIP) * STRIP

    @property
    def rotation(self) -> Rotation | None:
        return Rotation.fitting(self.key_columns) if self.format.rotates else None

    @property
    def key_bytes(self) -> int:
        """With their scales. The values' scales start here."""
        return SCALE_BYTES + PAGE * self.key_columns * self.format.dtype.itemsize

    @property
    def bytes(self) -> int:
        return self.key_bytes + SCALE_BYTES + PAGE * self.value_columns * self.format.dtype.itemsize

    def parts(self, page: Tensor, offset: int, heads: int) -> HeadParts:
        cell, dtype = self.format.cell, self.format.dtype
        own = page[offset : offset + heads * self.bytes].view(heads, self.bytes)
        edges = [SCALE_BYTES, self.key_bytes, self.key_bytes + SCALE_BYTES]
        key_scales, keys, value_scales, values = own.tensor_split(edges, dim=1)
        return HeadParts(
            key_scales.view(torch.float32),
            keys.view(dtype).unflatten(1, (PAGE // STRIP, -1, STRIP, cell)).transpose(2, 3),
            value_scales.view(torch.float32),
            values.view(dtype).unflatten(1, (PAGE // cell, -1, cell)).transpose(2, 3),
        )

    def decode(self, page: Tensor, offset: int, heads: int) -> tuple[Tensor, Tensor]:
        """Keys and values as float32 `[heads, 64, depth]`. Unwritten positions hold anything."""
        parts = self.parts(page, offset, heads)
        keys = parts.keys.reshape(heads, PAGE, -1) * parts.key_scales[..., None]
        values = parts.values.reshape(heads, PAGE, -1) * parts.value_scales[..., None]
        keys = keys if self.rotation is None else self.rotation.apply(keys)
        return keys[..., : self.depth], values[..., : self.value_depth]


class Place(NamedTuple):
    """Where one layer's heads are.

    Layers with the same sliding window share a *shelf* of pages, which they give up together.
    """

    shelf: int
    offset: int  # bytes into each of that shelf's pages


class PageTable:
    """One sequence's pages. Tables may share pages: a page lives as long as one of them has it."""

    def __init__(self, shelves: int) -> None:
        self.pages: dict[tuple[int, int], Tensor] = {}  # by the page's number and its shelf
        self.addresses = np.zeros((0, shelves), np.int64)  # the same, for generated code
        self._tensor = torch.from_numpy(self.addresses)

    @property
    def address(self) -> int:
        """Of `addresses`."""
        return self._tensor.data_ptr()

    def put(self, number: int, shelf: int, page: Tensor) -> None:
        if number >= len(self.addresses):
            self._hold(np.pad(self.addresses, ((0, number + 16), (0, 0))))
        self.pages[number, shelf], self.addresses[number, shelf] = page, page.data_ptr()

    def drop(self, number: int, shelf: int) -> None:
        self.pages.pop((number, shelf), None)

    def copy(self) -> "PageTable":
        twin = PageTable(self.addresses.shape[1])
        twin.pages = self.pages.copy()
        twin._hold(self.addresses.copy())
        return twin

    def read(
        self, layout: HeadLayout, place: Place, heads: int, first: int, stop: int
    ) -> tuple[Tensor, Tensor]:
        """The keys and values of these positions, as float32 `[heads, positions, depth]`."""
        pages = (self.pages[n, place.shelf] for n in range(first // PAGE, -(-stop // PAGE)))
        decoded = zip(*(layout.decode(page, place.offset, heads) for page in pages), strict=True)
        keys, values = (torch.cat(x, 1).narrow(1, first % PAGE, stop - first) for x in decoded)
        return keys, values

    def _hold(self, addresses: np.ndarray[tuple[int, int], np.dtype[np.int64]]) -> None:
        self.addresses, self._tensor = addresses, torch.from_numpy(addresses)


RUN = 48  # the most tokens in one row of a table of runs: whole register tiles, and whole cells
RUN_FIELDS = ("first", "count", "position", "keys", "table", "shelves")


class Run(NamedTuple):
    """Consecutive tokens of a batch that belong to one sequence."""

    first: int  # the number of its first token in the batch
    tokens: int
    position: int  # of that token in the sequence
    keys: int  # the length of the sequence, once these tokens are in it
    table: PageTable


@dataclass(frozen=True)
class Runs:
    """Which sequence each token of a batch belongs to."""

    each: Sequence[Run]

    @cached_property
    def packed(self) -> Tensor:
        """A row of `RUN_FIELDS` for each piece of work. It is valid while the tables are unchanged.

        Long runs are cut at multiples of `RUN`, so that no two threads write to one cell.
        """
        rows = []
        for first, tokens, position, keys, table in self.each:
            stop, shelves = position + tokens, table.addresses.shape[1]
            for edge in range(position - position % RUN, stop, RUN):
                start, end = max(edge, position), min(edge + RUN, stop)
                rows.append(
                    (first + start - position, end - start, start, keys, table.address, shelves)
                )
        return torch.from_numpy(np.array(rows, np.int64))
