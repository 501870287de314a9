"""Attention that a model spells out: a product, a scale and a mask, softmax, and another product.

As one node it never stores its scores, multiplies in int16, and can skip padding.
"""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypeGuard, cast

import torch

from bitlathe.graph.nodes import Attend, Graph, Loop, Multiply, Node, map_views
from bitlathe.graph.passes.loops import sole_loops
from bitlathe.graph.sizes import Size, at_most
from bitlathe.graph.views import Buffer, Split, View, correspondence
from bitlathe.kernels.cpu.sources import Strided
from bitlathe.kernels.expressions import Expression, constant, load, safe_softmax, softmax, where
from bitlathe.kernels.problems.attention import HIDING, Scoring

_DEEPEST = 512  # of a head; the kernel unrolls along it
_FEW_QUERIES = 7  # these would not repay putting the keys and values into pages


class _OtherError(Exception):
    """Why these nodes are not attention."""


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise _OtherError(reason)


def find_attention(graph: Graph) -> Graph:
    finder, replaced = _Finder(graph), dict[Node, list[Node]]()
    for node in filter(_is_plain_product, graph.nodes):
        with suppress(_OtherError):
            replaced |= finder.attention_ending_in(node)
    return replace(graph, nodes=[new for node in graph.nodes for new in replaced.get(node, [node])])


def _is_plain_product(node: Node | None) -> TypeGuard[Multiply]:
    return isinstance(node, Multiply) and isinstance(node.source, Strided) and node.is_movable


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._readers, self._loops = graph, graph.readers(), sole_loops(graph)
        self._products = {x.out[0].buffer: x for x in filter(_is_plain_product, graph.nodes)}

    def attention_ending_in(self, last: Multiply) -> dict[Node, list[Node]]:
        """What takes the place of which nodes. The rest of it is left to pruning."""
        _require(not at_most(last.x.shape[1], _FEW_QUERIES), "it has few queries")
        first, scaling = self._scores_of(last)
        inputs, nodes = [first.x, first.weights, last.weights.arranged([0, 2, 1])], list[Node]()
        _require(all(x.dtype == last.out[0].dtype for x in inputs), "its operands differ in type")
        _require(all(at_most(x.shape[2], _DEEPEST) for x in inputs), "its heads are too deep")
        _require((*first.x.shape[:2], first.weights.shape[1]) == last.x.shape, "it is reshaped")
        _require(all(x.elements != 0 for x in inputs), "it is empty")

        totals = _by_instance(last.x.shape, first.out[0])
        heads = self._heads_of([*inputs, _like(totals, scaling.out)] if scaling else inputs)
        query, key, value = (self._rows(x.split(0, heads), nodes) for x in inputs)
        scale, mask = self._scoring(totals.split(0, heads), scaling, nodes)
        matrix = last.out[0]
        out = _by_instance((*last.x.shape[:2], matrix.shape[1]), matrix).split(0, heads)
        place, out = self._destination(out) or (last, out)
        format = Attend.format_for(query.dtype)
        nodes.append(Attend(out, query, key, value, mask, Scoring(scale), format))
        return {last: [], place: nodes}

    def _scores_of(self, last: Multiply) -> tuple[Multiply, Loop | None]:
        """The first product, and the loop that scales and masks its result, if there is one."""
        read, reader = last.x, cast(Node, last)
        _require(read == _by_instance(read.shape, read), "its weights are not read in order")
        while (loop := self._only_for(reader, read.buffer)) and _is_copy(loop):
            read, reader = _read_in_place(loop, loop.value.sources[0]), loop
        _require(loop and _is_softmax(loop), "it has no softmax")
        assert loop is not None
        _require(
            (loop.out.shape[-1], loop.out.strides[-1]) == (last.x.shape[2], 1), "not over keys"
        )
        scores = _read_in_place(loop, loop.value.sources[0]).buffer
        if scaling := self._only_for(loop, scores):
            made = [x for x in scaling.value.sources if x.buffer in self._products]
            _require(len(made) == 1 and not scaling.needs_rows, "its scores are not of one product")
            scores, loop = _read_in_place(scaling, made[0]).buffer, scaling
        _require(scores in self._products and self._is_only_for(loop, scores), "others read them")
        return self._products[scores], scaling

    def _is_only_for(self, reader: Node, buffer: Buffer) -> bool:
        return self._readers[buffer] == {reader} and self._graph.is_private(buffer)

    def _only_for(self, reader: Node, buffer: Buffer) -> Loop | None:
        return self._loops.get(buffer) if self._is_only_for(reader, buffer) else None

    def _heads_of(self, stacks: list[View]) -> Size:
        """Instances are samples times heads. The loops that make them show where they part."""
        for stack in stacks:
            if loop := self._loops.get(stack.buffer):
                split = correspondence(loop.coalesced().out, stack)
                if isinstance(split, Split) and split.axis == 0:
                    return split.inner
        return stacks[0].shape[0]

    def _rows(self, heads: View, nodes: list[Node]) -> View:
        """With dense rows. If it was only copied to suit a product, that is what it came from."""
        copy = self._loops.get(heads.buffer)
        # A product may be the end of other attention, and then no longer writes its own buffer.
        if copy and copy.value.op == "load" and copy.value.detail.buffer not in self._products:
            copy = copy.coalesced()
            if callable(carry := correspondence(copy.out, heads)):
                heads = carry(copy.value.detail)
        if heads.strides[3] == 1:
            return heads
        dense = View.new(heads.dtype, heads.shape)
        nodes.append(Loop(dense, load(heads)).squeezed())
        return dense

    def _scoring(
        self, totals: View, scaling: Loop | None, nodes: list[Node]
    ) -> tuple[float, View | None]:
        if scaling is None:
            return 1.0, None
        loop = scaling.coalesced()
        carry = correspondence(loop.out, _like(totals, loop.out))
        if not callable(carry):
            raise _OtherError("its mask has other axes")
        scale, added = _affine(map_views(loop.value, carry), totals.buffer)
        return scale, None if added is None else _stored(added, totals.shape, nodes)

    def _destination(self, out: View) -> tuple[Node, View] | None:
        """A loop that only puts the heads side by side, and where it puts them."""
        if len(readers := self._readers[out.buffer]) != 1:
            return None
        (loop,) = readers
        if not (isinstance(loop, Loop) and self._is_only_for(loop, out.buffer) and loop.is_movable):
            return None
        copy = loop.coalesced()
        if copy.value.op != "load" or copy.encoding or not copy.value.detail.is_whole:
            return None
        carry = correspondence(copy.value.detail, out)
        return (
            (loop, carry(copy.out)) if callable(carry) and carry(copy.out).strides[3] == 1 else None
        )


def _by_instance(shape: tuple[Size, ...], view: View) -> View:
    """The view's buffer, dense in that shape."""
    _require(view.is_whole, "it takes a part of a result")
    return replace(View.new(view.dtype, shape), buffer=view.buffer)


def _like(view: View, other: View) -> View:
    return replace(view, buffer=other.buffer, dtype=other.dtype)


def _is_copy(loop: Loop) -> bool:
    return all(
        x.op in ("load", "cast") and x.dtype.is_floating_point
        for x in (*loop.value.parts, loop.value)
    )


def _is_softmax(loop: Loop) -> bool:
    rows = [load(source).to(torch.float32) for source in loop.value.sources]
    formulas = (softmax, safe_softmax) if len(rows) == 1 else ()
    return any(loop.value is formula(rows[0]).to(loop.out.dtype) for formula in formulas)


def _read_in_place(loop: Loop, source: View) -> View:
    """The source, provided that each element is read from where its result goes."""
    _require(source.is_whole and source.strides == loop.out.strides, "it rearranges its scores")
    _require(sum(x.buffer is source.buffer for x in loop.value.sources) == 1, "it reads them twice")
    return source


class _Affine(NamedTuple):
    scale: float
    added: Expression | None


def _affine(x: Expression, totals: Buffer) -> _Affine:
    """`x` as the totals times a number, plus something that does not depend on them."""
    if x.op == "load":
        return _Affine(1.0, None)
    places = [
        n for n, part in enumerate(x.operands) if any(s.buffer is totals for s in part.sources)
    ]
    _require(len(places) == 1 and x.dtype.is_floating_point, "its scores are not linear")
    scale, added = _affine(x.operands[places[0]], totals)
    other = next((part for part in x.operands[::-1] if part is not x.operands[places[0]]), x)
    number = other.detail if other.op == "constant" else None
    match x.op, places[0]:
        case "cast", _:
            return _Affine(scale, added)
        case "add", _:
            return _Affine(scale, other if added is None else added + other)
        case "sub", 0:
            return _Affine(scale, -other if added is None else added - other)
        case "mul", _ if number:
            return _Affine(scale * number, added and added * other)
        case "div", 0 if number:
            return _Affine(scale / number, added and added / other)
        case "where", 1 | 2 if number is not None and number <= HIDING:
            branches = added or constant(0.0, torch.float32), constant(number, torch.float32)
            return _Affine(scale, where(x.operands[0], *branches[:: 1 if places[0] == 1 else -1]))
    raise _OtherError("its scores are not linear")


def _stored(mask: Expression, shape: tuple[Size, ...], nodes: list[Node]) -> View:
    """In dense rows, with nothing repeated that need not be."""
    loaded = mask.operands[0] if mask.op == "cast" else mask
    if loaded.op == "load" and loaded.dtype.is_floating_point and loaded.detail.strides[3] == 1:
        return cast(View, loaded.detail)
    varies = [*(any(x.strides[axis] != 0 for x in mask.sources) for axis in range(3)), True]
    own = tuple(size if moves else 1 for size, moves in zip(shape, varies, strict=True))
    out = View.new(torch.float32, own)
    nodes.append(
        Loop(out, map_views(mask, lambda x: replace(x, shape=own)).to(out.dtype)).squeezed()
    )
    return out.expanded(shape)
