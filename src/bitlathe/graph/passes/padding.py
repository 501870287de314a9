"""A graph for ragged batches, which does no work on their padding.

Most of a text model treats each token alone. Such nodes are *packed*: their buffers hold only the
real tokens, one after another, as `Ragged` numbers them. Attention is told where each sample's
tokens lie. Any other node gets a padded copy of what it reads, with zeros for the padding.

Those zeros are not what the model would have computed there, so whatever follows from them is
*stale* at padded positions. The pass follows that through the graph, and gives up if it could reach
a real token, as it would through a convolution along the text.
"""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import sympy
import torch

from bitlathe.graph.nodes import Attend, Graph, Linear, Loop, LowRank, Multiply, Node, views_in
from bitlathe.graph.sizes import Size, product, quotient
from bitlathe.graph.views import COUNTER, Buffer, View
from bitlathe.kernels.expressions import Expression, apply, constant, gather, load, where

Axes = tuple[int, ...]  # of a view: the batch and the position, or one axis of all tokens

_TOKENS = sympy.Symbol("tokens", integer=True, positive=True)


class Packed(NamedTuple):
    graph: Graph  # its last arguments are the fields of a `Ragged`
    returns_padding: bool  # some result has stale positions
    reads_first_token: bool  # so padding on the left would reach a result


class MixesTokensError(Exception):
    """Padding may affect real tokens, so it has to be computed."""


def pack_tokens(graph: Graph, mask: int, shape: tuple[Size, ...], arguments: int) -> Packed:
    """Of the graph's `arguments`, number `mask` marks real tokens in a `[batch, length]` shape."""
    packer = _Packer(graph, mask, shape, arguments)
    for node in graph.nodes:
        packer.add(node)
    if not packer.twins:
        raise MixesTokensError("no layer treats its tokens alone")
    for result in views_in(graph.results):
        packer.pad(result.buffer)
    packed = replace(graph, nodes=packer.nodes, symbols={**graph.symbols, _TOKENS: arguments})
    return Packed(packed, not packer.stale.isdisjoint(graph.returned), packer.reads_first_token)


class _Packer:
    def __init__(self, graph: Graph, mask: int, shape: tuple[Size, ...], arguments: int) -> None:
        self._batch, self._length = shape
        self._all = product(shape)
        self._writers = Counter(buffer for node in graph.nodes for buffer in node.writes)
        shapes = (self._batch, 3), (_TOKENS,), (_TOKENS,), (self._all,)
        tables = [View.new(torch.int64, shape) for shape in shapes]
        for number, table in enumerate(tables, arguments + 1):
            table.buffer.argument = number
        self._spans, self._samples, self._positions, self._numbers = tables

        self.nodes: list[Node] = []
        self.twins: dict[Buffer, Buffer] = {}  # from a buffer to the packed one in its place
        self.stale: set[Buffer] = set()
        self.reads_first_token = False
        self._padded: set[Buffer] = set()  # those of the twins that have been made again
        # The mask, and what is computed from it.
        self._masks = {b for node in graph.nodes for b in node.reads if b.argument == mask}
        self._masked: set[Buffer] = set()  # attention weights, which are zero for padding

    def add(self, node: Node) -> None:
        if (packed := self._packed(node)) is not None:
            self.nodes.append(packed)
            self.stale.update(node.writes)
            return
        stale = [view for view in _inputs(node) if view.buffer in self.stale]
        for view in stale:
            self.pad(view.buffer)
        self.nodes.append(node)
        if not stale and not self._masks.isdisjoint(node.reads):
            self._masks.update(node.writes)
        others = [view for view in stale if not self._is_first_token(view)]
        self.reads_first_token |= len(others) < len(stale)
        if others:
            if not self._keeps_padding_apart(node, others):
                raise MixesTokensError(f"a {type(node).__name__.lower()} step may mix its tokens")
            self.stale.update(node.writes)

    def pad(self, buffer: Buffer) -> None:
        """Make a packed buffer again as it was traced, with zeros for its padding."""
        if buffer in self.twins and buffer not in self._padded:
            self._padded.add(buffer)
            shape = self._all, self._width(buffer)
            out = View(buffer, buffer.dtype, shape, (shape[1], 1))
            number = load(self._numbers.inserted(1, shape[1]))
            rows = replace(out, buffer=self.twins[buffer]).base(shape, (0, 1))
            row = gather(load(rows), apply("maximum", number, 0) * shape[1])
            self.nodes.append(Loop(out, where(number < 0, constant(0, row.dtype), row)))

    # Which nodes can be packed

    def _packed(self, node: Node) -> Node | None:
        outs = list(views_in(node.out))
        is_own = all(self._writers[x.buffer] == 1 and not x.buffer.is_mutated for x in outs)
        if not is_own or not all(map(self._token_axes, outs)):
            return None
        if isinstance(node, Loop):
            return self._packed_loop(node)
        if isinstance(node, Linear) and node.encoded.buffer in self.twins:
            encoded = replace(node.encoded, buffer=self.twins[node.encoded.buffer])
            return self._packed_product(replace(node, encoded=encoded))
        if isinstance(node, Multiply) and self._token_axes(node.x) == (1,):
            if node.weights.buffer in self.stale or not self._is_in_order(node.x):
                return None
            x = self._stored(node.x.arranged([1, 2])).inserted(0, 1)
            return self._packed_product(replace(node, x=x))
        if isinstance(node, LowRank) and self._token_axes(node.x):
            x = self._stored(node.x)
            for out in node.out:
                self._new_twin(out.buffer)
            return replace(node, out=tuple(self._in_twin(out, (0,)) for out in node.out), x=x)
        if isinstance(node, Attend) and self._is_masked(node) and node.cache is None:
            rows = [x for x in (node.query, node.key, node.value) if x is not None]
            axes = (2,) if self._batch == 1 else (0, 2)  # where the kernel expects its tokens
            is_in_order = all(self._token_axes(x) == axes for x in (node.out, *rows))
            if is_in_order and all(x.buffer in self.twins for x in rows):
                self._new_twin(node.out.buffer)
                packed = node.mapped(
                    lambda x: replace(x, buffer=self.twins.get(x.buffer, x.buffer))
                )
                return replace(packed, spans=self._spans)
        return None

    def _packed_loop(self, loop: Loop) -> Loop | None:
        axes, sources = self._token_axes(loop.out), loop.value.sources
        follows = any(x.buffer in self.twins for x in sources)
        if loop.encoding is None and not (follows and loop.out.order is not None):
            return None
        for x in sources:
            varies = any(x.strides[axis] != 0 for axis in axes)
            if varies and (x.is_base or x.buffer is COUNTER):
                return None
            if x.buffer in self.stale and not (varies and self._is_in_order(x)):
                return None
        value = loop.value.substitute(lambda x: self._read(x, axes))
        self._new_twin(loop.out.buffer)
        return replace(loop, out=self._in_twin(loop.out, axes), value=value)

    def _packed_product(self, node: Linear | Multiply) -> Node:
        for out in node.out:
            self._new_twin(out.buffer)
        epilogue = node.epilogue.substitute(
            lambda x: load(self._stored(x) if isinstance(x, View) else x)
        )
        return replace(node, out=tuple(self._in_twin(x, (0,)) for x in node.out), epilogue=epilogue)

    # Views of packed tokens

    def _new_twin(self, buffer: Buffer) -> None:
        self.twins[buffer] = Buffer(buffer.dtype, _TOKENS * self._width(buffer))

    def _in_twin(self, view: View, axes: Axes) -> View:
        rest = replace(_without(view, axes), buffer=self.twins[view.buffer])
        return rest.inserted(0, _TOKENS, self._width(view.buffer))

    def _read(self, view: View, axes: Axes) -> Expression:
        """The view's elements for the real tokens, which are its first axis."""
        if view.buffer in self.twins and self._token_axes(view) == axes:
            return load(self._in_twin(view, axes))
        self.pad(view.buffer)
        rest, step = _without(view, axes).inserted(0, _TOKENS), view.strides[axes[-1]]
        across = view.strides[axes[0]] if len(axes) == 2 else product((self._length, step))
        if step == across == 0:
            return load(rest)
        sample, position = (
            load(replace(table, shape=rest.shape, strides=(1, *[0] * len(rest.shape[1:]))))
            for table in (self._samples, self._positions)
        )
        per_sample, per_position = (
            load(View.counting(stride, (), ()).expanded(rest.shape)) for stride in (across, step)
        )
        offset = sample * per_sample + position * per_position
        return gather(load(rest.base(rest.shape, rest.strides)), offset)

    def _stored(self, matrix: View) -> View:
        """The real rows of a matrix that has one for each token, in memory."""
        if matrix.buffer in self.stale and not self._is_in_order(matrix):
            raise MixesTokensError("a product reads its tokens out of order")
        value = self._read(matrix, (0,))
        if value.op == "load":
            return value.detail  # type: ignore[no-any-return]
        copy = View.new(matrix.dtype, (_TOKENS, matrix.shape[1]))
        self.nodes.append(Loop(copy, value))
        return copy

    def _width(self, buffer: Buffer) -> Size:
        """Its elements for each token, or None."""
        return quotient(buffer.elements, self._all)

    def _token_axes(self, view: View) -> Axes:
        """Empty unless its buffer lies token after token, and it visits a part of each in order."""
        width = self._width(view.buffer)
        axes = list(zip(view.shape, view.strides, strict=True))[:-1]
        for wanted in (
            [(self._all, width)],
            [(self._batch, width and product((self._length, width))), (self._length, width)],
        ):
            if isinstance(width, int) and all(axis in axes for axis in wanted):
                found = tuple(map(axes.index, wanted))
                return found if _stays_within(_without(view, found), width) else ()
        return ()

    # Where stale positions can reach

    def _is_in_order(self, view: View) -> bool:
        """Whether each of its elements belongs to the token that its position suggests."""
        keeps_tokens = any(size in (self._length, self._all) for size in view.shape)
        return bool(self._token_axes(view)) or (keeps_tokens and view.order is not None)

    def _is_first_token(self, view: View) -> bool:
        width, pairs = self._width(view.buffer), zip(view.shape, view.strides, strict=True)
        if view.buffer not in self.twins or view.is_base:
            return False
        sample = self._batch, product((self._length, width))
        samples = tuple(axis for axis, pair in enumerate(pairs) if pair == sample)
        return _stays_within(_without(view, samples), width)

    def _is_masked(self, node: Attend) -> bool:
        return node.mask is not None and node.mask.buffer in self._masks

    def _keeps_padding_apart(self, node: Node, stale: list[View]) -> bool:
        """Whether what it writes for real tokens is right, although it reads these views."""
        if isinstance(node, Attend):
            return self._is_masked(node)
        if isinstance(node, Multiply) and not isinstance(node.x.shape[2], int):
            return node.x.buffer in self._masked  # it sums over tokens
        if isinstance(node, Linear | Multiply | LowRank):
            return all(x.offset == 0 or self._is_in_order(x) for x in stale)
        if not isinstance(node, Loop):
            return False
        for x in stale:  # a gather may pick within a token, as relative positions do
            steps = (
                step for size, step in zip(x.shape, x.strides, strict=True) if size == self._length
            )
            if not (any(step != 0 for step in steps) if x.is_base else self._is_in_order(x)):
                return False
        sums_tokens = node.value.reduces and not isinstance(node.out.shape[-1], int)
        is_masked = not self._masks.isdisjoint(node.reads)
        if (sums_tokens and is_masked) or all(x.buffer in self._masked for x in stale):
            self._masked.update(node.writes)
        is_whole = node.out.order is not None or node.encoding is not None
        return is_whole and (is_masked or not sums_tokens)


def _inputs(node: Node) -> list[View]:
    return [view for view in views_in(node) if view.buffer in node.reads]


def _without(view: View, axes: Axes) -> View:
    return view.arranged([axis for axis in range(len(view.shape)) if axis not in axes])


def _stays_within(view: View, width: int) -> bool:
    """Whether it reaches no further than one token's elements."""
    numbers = (view.offset, *view.shape, *view.strides)
    if not all(isinstance(number, int) and number >= 0 for number in numbers):
        return False
    reach = sum((size - 1) * step for size, step in zip(view.shape, view.strides, strict=True))
    return bool(view.offset + reach < width)
