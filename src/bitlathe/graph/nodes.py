"""The graph: a list of nodes in the order that they run, which read and write views."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import sympy
import torch

from bitlathe.dispatch import Choice
from bitlathe.formats.canonical import Header
from bitlathe.formats.pages import CACHE_FORMATS, CacheFormat
from bitlathe.graph.sizes import Size, size_of
from bitlathe.graph.views import COUNTER, Buffer, View
from bitlathe.kernels.cpu.products import Arithmetic
from bitlathe.kernels.cpu.recurrent.plan import Pass
from bitlathe.kernels.cpu.sources import Source
from bitlathe.kernels.expressions import Expression, load
from bitlathe.kernels.problems.attention import Scoring
from bitlathe.kernels.problems.conv import ConvProblem
from bitlathe.kernels.steps import Kernel, Slot
from bitlathe.ops._conv_settings import Settings


class Record:
    """A frozen dataclass whose fields may hold views."""

    def mapped(self, change: Callable[[View], View]) -> Self:
        names = self.__dataclass_fields__  # type: ignore[attr-defined]
        return type(self)(*(map_views(getattr(self, name), change) for name in names))


def map_views(value: Any, change: Callable[[View], Any]) -> Any:
    if isinstance(value, View):
        return change(value)
    if isinstance(value, Expression):
        return value.substitute(lambda source: load(map_views(source, change)))
    if isinstance(value, Record):
        return value.mapped(change)
    if isinstance(value, tuple | list) and not isinstance(value, Settings):
        return tuple(map_views(item, change) for item in value)
    if isinstance(value, dict):
        return {name: map_views(item, change) for name, item in value.items()}
    return value


def views_in(value: Any) -> Iterator[View]:
    if isinstance(value, View):
        yield value
    elif isinstance(value, Expression):
        yield from (source for source in value.sources if isinstance(source, View))
    elif isinstance(value, Record):
        for name in value.__dataclass_fields__:  # type: ignore[attr-defined]
            yield from views_in(getattr(value, name))
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from views_in(item)


@dataclass(frozen=True, eq=False)
class Node(Record):
    out: Any  # the views that it creates

    @cached_property
    def writes(self) -> list[Buffer]:
        return [view.buffer for view in views_in(self.out)]

    @cached_property
    def reads(self) -> list[Buffer]:
        buffers = dict.fromkeys(view.buffer for view in views_in(self))
        return [b for b in buffers if b is not COUNTER and b not in self.writes]

    @property
    def late_sizes(self) -> tuple[Size, ...] | None:
        """Those that must have values before its steps can be laid out, if any must."""
        return None

    @property
    def is_movable(self) -> bool:
        """It gives the same result anywhere after its inputs were made."""
        return not any(buffer.is_mutated for buffer in (*self.reads, *self.writes))


@dataclass(frozen=True, eq=False)
class Call(Node):
    """An operator as it was traced. If it is still here at the end, PyTorch runs it."""

    out: tuple[View | None, ...]  # for each result, flattened; None if it is no new tensor
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    has_effects: bool = False
    overwrites: bool = False  # it works in place, but `out` stands for all of its first argument
    writes_part: bool = False  # its one effect is on its first argument, a part of a larger buffer
    reason: str = "no kernel is generated for it"

    def arguments(self) -> dict[str, Any]:
        """All of them, in the schema's order."""
        return {
            each.name: self.args[n]
            if n < len(self.args)
            else self.kwargs.get(each.name, each.default_value)
            for n, each in enumerate(self.op._schema.arguments)
        }


@dataclass(frozen=True)
class Weight(Record):
    packed: View
    header: Header


@dataclass(frozen=True)
class Encoding(Record):
    arithmetic: Arithmetic
    weight: Weight | None  # only if the encoding depends on it


@dataclass(frozen=True, eq=False)
class Loop(Node):
    """`out = value`. All views have one shape, whose last axis is the row."""

    out: View
    value: Expression
    encoding: Encoding | None = None

    @property
    def needs_rows(self) -> bool:
        return self.value.reduces or self.encoding is not None

    def reframed(self, change: Callable[[View], View]) -> Loop:
        value = map_views(self.value, change)
        return replace(self, out=change(self.out), value=value)

    def squeezed(self) -> Loop:
        """Without axes of one element, but for a row that is needed."""
        shape = self.out.shape
        axes = [n for n, size in enumerate(shape[:-1]) if size != 1]
        if not shape:
            return self.reframed(lambda view: view.inserted(0, 1))
        if self.needs_rows or shape[-1] != 1 or not axes:
            axes.append(len(shape) - 1)
        return self if len(axes) == len(shape) else self.reframed(lambda view: view.arranged(axes))

    def coalesced(self) -> Loop:
        """With as few axes as its views allow."""
        loop = self.squeezed()
        for axis in reversed(range(len(loop.out.shape) - 1 - self.needs_rows)):
            if all(view.can_merge(axis) for view in (loop.out, *loop.value.sources)):
                loop = loop.reframed(lambda view, axis=axis: view.merged(axis))  # type: ignore[misc]
        return loop


@dataclass(frozen=True, eq=False)
class Finishing(Node):
    """A node that passes its sums through an epilogue. Their views are `[rows, outputs]`."""

    out: tuple[View, ...]
    epilogue: Expression

    def can_finish(self, out: View, operands: list[View]) -> bool:
        in_memory = all(x.strides[1] in (0, 1) and x.buffer is not COUNTER for x in operands)
        return in_memory and not any(x.is_base for x in operands) and out.strides[1] == 1


@dataclass(frozen=True, eq=False)
class Linear(Finishing):
    """One or several layers on the same encoded rows."""

    encoded: View
    weights: tuple[Weight, ...]
    biases: tuple[View | None, ...]
    dtype: torch.dtype
    arithmetic: Arithmetic
    choice: Choice


@dataclass(frozen=True, eq=False)
class Multiply(Finishing):
    """A batch of products that encodes its own rows. `out` has the rows of all instances."""

    x: View  # `[instances, rows, columns]`
    weights: View  # `[instances, outputs, columns]`
    source: Source
    arithmetic: Arithmetic
    choice: Choice


@dataclass(frozen=True, eq=False)
class MultiplyGroups(Node):
    """Each matrix of a stack takes the next run of rows, up to its entry of `ends`."""

    out: tuple[View, View]  # `[rows, outputs]`, and zeroed counters for each group
    product: Multiply  # with all rows as one instance, and all matrices as its weights
    ends: View


@dataclass(frozen=True)
class Adapters(Record):
    """The LoRAs of one layer."""

    downs: tuple[View, ...]
    ups: tuple[View, ...]
    scales: View


@dataclass(frozen=True, eq=False)
class LowRank(Node):
    """What their adapters add to one or several layers on the same rows. All views are dense."""

    out: tuple[View, ...]  # `[rows, outputs]` of float32, for each layer
    x: View  # `[rows, columns]`
    layers: tuple[Adapters, ...]


@dataclass(frozen=True, eq=False)
class Convolve(Finishing):
    """The output is channels-last, so the rows are its pixels. The bias is in the epilogue."""

    x: View
    weight: View  # packed, or plain as the problem says
    x_range: View | None  # its least and greatest input, if that may come as codes
    problem: ConvProblem  # of floats even if they are codes, and with stand-ins for open sizes
    settings: Settings

    @property
    def late_sizes(self) -> tuple[Size, ...]:
        return self.x.shape

    def can_finish(self, out: View, operands: list[View]) -> bool:
        dense = self.out[0].strides
        alike = out.strides == dense and out.dtype == self.x.dtype
        served = all(x.strides in (dense, (0, 1), (0, 0)) for x in operands)
        return alike and served and super().can_finish(out, operands)


@dataclass(frozen=True, eq=False)
class Recur(Node):
    """One direction of a recurrent layer. `out` has the arrays that it fills."""

    out: tuple[View, ...]
    forward: Pass
    operands: tuple[Slot, ...]
    sizes: tuple[Size, ...]  # steps, batch, inputs, the widths of both states, and threads
    choice: Choice

    @property
    def late_sizes(self) -> tuple[Size, ...]:
        return self.sizes


@dataclass(frozen=True, eq=False)
class Lookup(Node):
    out: View
    numbers: View  # dense int64, and checked
    weight: Weight


@dataclass(frozen=True)
class Cached(Record):
    """One layer's place in a KV cache."""

    runs: View
    shelf: int
    offset: int
    key_heads: int


@dataclass(frozen=True, eq=False)
class Attend(Node):
    """All views are `[batch, heads, rows, columns]`. With a cache, keys and values are appended."""

    out: View
    query: View
    key: View | None
    value: View | None
    mask: View | None
    scoring: Scoring
    format: CacheFormat
    cache: Cached | None = None
    sinks: View | None = None
    spans: View | None = None  # those of a `Ragged`, if all views but the mask are packed

    @staticmethod
    def format_for(dtype: torch.dtype) -> CacheFormat:
        """Integers of 16 bits multiply twice as fast, and are more precise than floats of 16."""
        return CACHE_FORMATS["float32" if dtype == torch.float32 else "int16"]


@dataclass(frozen=True, eq=False)
class Pool(Node):
    """Both views are `[batch, channels, height, width]`, and channels-last."""

    out: View
    x: View
    taps: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    averages: bool
    counts_padding: bool
    is_adaptive: bool = False  # the sizes alone decide the windows


@dataclass(frozen=True, eq=False)
class Invoke(Node):
    """A kernel that no pass looks into, with its argument block."""

    out: tuple[View, ...]
    kernel: Kernel
    slots: tuple[Slot, ...]
    is_small: bool


@dataclass(frozen=True, eq=False)
class Banded(Node):
    """A chain of nodes whose views are those of one band, in terms of `FIRST` and `COUNT`."""

    out: tuple[View, ...]
    nodes: tuple[Node, ...]
    units: Size
    height: Size  # the rows of a unit
    between: frozenset[Buffer]  # no other node uses these, so they need only hold a band


@dataclass(frozen=True)
class Graph:
    nodes: list[Node]
    results: tuple[Any, ...]  # views, sizes and plain values
    symbols: dict[Any, int]  # which argument each symbolic size is
    conditions: tuple[Any, ...]  # what tracing assumed of those sizes

    @cached_property
    def returned(self) -> set[Buffer]:
        return {view.buffer for view in views_in(self.results)}

    def readers(self) -> dict[Buffer, set[Node]]:
        readers = defaultdict(set)
        for node in self.nodes:
            for buffer in node.reads:
                readers[buffer].add(node)
        return readers

    def substituted(self, values: dict[Any, Size]) -> Graph:
        """With these symbols replaced in all of its calls' sizes."""

        def changed(value: Any) -> Any:
            if isinstance(value, View):
                value.buffer.elements = changed(value.buffer.elements)
                return View(
                    value.buffer, value.dtype, *changed((value.shape, value.strides, value.offset))
                )
            if isinstance(value, Call):
                return replace(
                    value,
                    **changed({name: getattr(value, name) for name in ("out", "args", "kwargs")}),
                )
            if isinstance(value, dict):
                return {name: changed(item) for name, item in value.items()}
            if isinstance(value, tuple):
                return tuple(map(changed, value))
            return size_of(value.xreplace(values)) if isinstance(value, sympy.Expr) else value

        return replace(self, nodes=[*map(changed, self.nodes)], results=changed(self.results))

    def is_private(self, buffer: Buffer) -> bool:
        """Nothing outside the graph's nodes sees it, so a pass may do without it."""
        return not (buffer.is_given or buffer in self.returned or buffer.is_mutated)
