"""The KV cache of one sequence. `formats/pages.py` draws its pages."""

import os
from dataclasses import dataclass, field

import torch
from torch import Tensor

from bitlathe.formats.huge_pages import zeroed_bytes
from bitlathe.formats.pages import PAGE, HeadLayout, PageTable, Place, Run, Runs
from bitlathe.kernels.problems.attention import AttentionProblem
from bitlathe.kernels.tables.attention import ATTENTION


@dataclass(frozen=True)
class CachedLayer:
    heads: int
    layout: HeadLayout
    window: int | None
    place: Place


@dataclass
class CacheLayout:
    """Where each layer's keys and values go. It is filled in while the model is traced."""

    layers: dict[int, CachedLayer] = field(default_factory=dict)
    page_bytes: dict[int | None, int] = field(default_factory=dict)  # of each window's shelf

    def add(self, index: int, heads: int, layout: HeadLayout, window: int | None) -> CachedLayer:
        offset = self.page_bytes.setdefault(window, 0)
        self.page_bytes[window] += heads * layout.bytes
        place = Place(list(self.page_bytes).index(window), offset)
        self.layers[index] = CachedLayer(heads, layout, window, place)
        return self.layers[index]

    def bytes_for(self, positions: int) -> int:
        kept = ((min(positions, w or positions), size) for w, size in self.page_bytes.items())
        return sum(-(-count // PAGE) * size for count, size in kept)

    def require_room(self, positions: int, sequences: int = 1) -> None:
        """Refuse now what the system would otherwise end the process for, much later."""
        needed, memory = sequences * self.bytes_for(positions), physical_memory()
        if needed > memory:
            raise MemoryError(
                f"the keys and values of {sequences} x {positions:,} tokens take "
                f"{needed / 1e9:.1f} GB, and this machine has {memory / 1e9:.1f} GB; shorten the "
                'text, or halve the cache with bl.compile(model, cache="int8")'
            )


class KVCache:
    """Cropping and forking cost next to nothing, whatever its length."""

    def __init__(self, layout: CacheLayout) -> None:
        self.layout, self.table, self.length = layout, PageTable(len(layout.page_bytes)), 0
        self._pages = 0  # that it has, or had before a window moved past them
        self._shared = 0  # the first so many may be another cache's too
        self._dropped = [0] * len(layout.page_bytes)  # from the start of each shelf

    def extend(self, tokens: int) -> Run:
        """Make room for so many more positions, and drop the pages that none of them can see."""
        start, self.length = self.length, self.length + tokens
        current, pages = start // PAGE, -(-self.length // PAGE)
        if current < self._shared:
            self._copy_page(current)
        if pages > self._pages:
            self.layout.require_room(self.length)
        for shelf, (window, size) in enumerate(self.layout.page_bytes.items()):
            for number in range(self._pages, pages):
                self.table.put(number, shelf, zeroed_bytes(size))
            while window and (self._dropped[shelf] + 1) * PAGE <= start + 1 - window:
                self.table.drop(self._dropped[shelf], shelf)
                self._dropped[shelf] += 1
        self._pages = max(pages, self._pages)
        return Run(0, tokens, start, self.length, self.table)

    def can_crop(self, length: int) -> bool:
        """Whether it still has all that the position after `length` sees."""
        shelves = zip(self.layout.page_bytes, self._dropped, strict=True)
        return all(n * PAGE <= max(length + 1 - (w or 0), 0) for w, n in shelves)

    def crop(self, length: int) -> None:
        assert length <= self.length and self.can_crop(length)
        self.length, pages = length, -(-length // PAGE)
        for number in range(pages, self._pages):
            for shelf in range(len(self._dropped)):
                self.table.drop(number, shelf)
        self._pages, self._shared = pages, min(self._shared, pages)

    def fork(self, length: int) -> "KVCache":
        """A cache of the first so many positions, which shares their full pages with this one."""
        twin = KVCache(self.layout)
        twin.table, twin.length, twin._pages = self.table.copy(), self.length, self._pages
        twin._dropped, twin._shared = self._dropped.copy(), self._pages
        twin.crop(length)
        if length % PAGE:
            twin._copy_page(length // PAGE)
        self._shared = max(self._shared, length // PAGE)
        return twin

    def write(self, index: int, keys: Tensor, values: Tensor) -> None:
        """Store one layer's last positions, from `[heads, positions, depth]`."""
        layer, tokens = self.layout.layers[index], keys.shape[1]
        depths = layer.layout.depth, layer.layout.value_depth
        shapes = [(layer.heads, tokens, depth) for depth in depths]
        if [keys.shape, values.shape] != shapes or tokens > self.length:
            raise ValueError(f"layer {index} of this model has no keys of {list(keys.shape)}")
        _, kernel = ATTENTION.choose(AttentionProblem(layer.layout, torch.float32))
        runs = Runs([Run(0, tokens, self.length - tokens, self.length, self.table)])
        keys, values = (x[None].float().contiguous() for x in (keys, values))
        kernel.store(keys, values, runs, layer.place)

    def read(self, index: int, first: int) -> tuple[Tensor, Tensor]:
        """One layer's keys and values from that position on, as `write` takes them."""
        layer = self.layout.layers[index]
        return self.table.read(layer.layout, layer.place, layer.heads, first, self.length)

    def _copy_page(self, number: int) -> None:
        for shelf in range(len(self._dropped)):
            self.table.put(number, shelf, self.table.pages[number, shelf].clone())
        self._shared = number


def physical_memory() -> float:
    is_known = "SC_PHYS_PAGES" in getattr(os, "sysconf_names", ())
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if is_known else float("inf")
