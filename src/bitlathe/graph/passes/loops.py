"""Fusing loops: a result that one loop alone reads is computed there, and never stored."""

from dataclasses import replace

from bitlathe.graph.nodes import Graph, Loop, Node, map_views
from bitlathe.graph.views import Buffer, Split, View, correspondence
from bitlathe.kernels.expressions import load

_FREE = ("load", "cast", "constant", "neg")
_MOST_OPERATIONS, _MOST_OPERANDS = 96, 12  # past these, registers spill and compiling drags


def fuse_pointwise(graph: Graph) -> Graph:
    """Chains of pointwise operators, which epilogues can then take whole."""
    return _fused(graph, with_rows=False)


def fuse_rows(graph: Graph) -> Graph:
    """Reductions with what surrounds them, and all of that into the encoding of rows."""
    return _fused(graph, with_rows=True)


def sole_loops(graph: Graph) -> dict[Buffer, Loop]:
    """Loops that make a whole buffer, and could as well make it later."""
    return {
        node.out.buffer: node
        for node in graph.nodes
        if isinstance(node, Loop) and node.encoding is None and node.out.order is not None
        if node.is_movable and graph.is_private(node.out.buffer)
    }


def _fused(graph: Graph, *, with_rows: bool) -> Graph:
    producers, readers = sole_loops(graph), graph.readers()
    absorbed: set[Node] = set()

    def may_fuse(loop: Loop) -> bool:
        return with_rows or not loop.needs_rows

    def grown(original: Loop) -> Loop:
        loop, waiting = original, list(original.reads)
        while waiting:
            buffer = waiting.pop()
            producer = producers.get(buffer)
            if producer is None or readers[buffer] != {original} or not may_fuse(producer):
                continue
            if buffer in loop.reads and (larger := _inlined(producer.coalesced(), loop)):
                loop = larger
                absorbed.add(producer)
                for source in producer.reads:
                    readers[source] = readers[source] - {producer} | {original}
                waiting += producer.reads
        return loop

    kept = []
    for node in reversed(graph.nodes):
        if node not in absorbed:
            kept.append(grown(node) if isinstance(node, Loop) and may_fuse(node) else node)
    return replace(graph, nodes=kept[::-1])


def _inlined(producer: Loop, loop: Loop) -> Loop | None:
    """`loop` with the producer's expression in place of every load of its result."""
    reading: Loop | None = loop
    while reading is not None and producer.out.buffer in reading.reads:
        view = next(x for x in reading.value.sources if x.buffer is producer.out.buffer)
        reading = _advanced(producer, reading, view)
    if reading is None or len(reading.value.parts) > _MOST_OPERATIONS:
        return None
    return reading if len(reading.value.sources) <= _MOST_OPERANDS else None


def _advanced(producer: Loop, loop: Loop, read: View) -> Loop | None:
    """One step toward inlining that load: the loop with an axis split or added, or without it."""
    carry, row = correspondence(producer.out, read), len(read.shape) - 1
    if carry is None:
        return None
    if isinstance(carry, Split):
        if carry.axis == row and loop.needs_rows:
            return None
        return loop.reframed(lambda view: view.split(carry.axis, carry.inner))
    # A value that is broadcast along the row is computed once for it. Along other axes it would be
    # computed again and again, which only a copy or a constant can afford.
    is_free = all(part.op in _FREE for part in (*producer.value.parts, producer.value))
    if not is_free and set(read.repeated_axes) - {row}:
        return None
    if not producer.needs_rows:
        value = map_views(producer.value, carry)
    else:
        length, is_summary = producer.out.shape[-1], producer.out.strides[-1] == 0
        if (
            is_summary
            and not loop.needs_rows
            and not read.repeated_axes
            and read.shape[row] != length
        ):
            return loop.reframed(lambda view: view.inserted(row + 1, length))
        if read.shape[row] != length or read.strides[row] != producer.out.strides[-1]:
            return None

        def along_rows(view: View) -> View:
            carried = carry(view)
            return replace(carried, strides=(*carried.strides[:-1], view.strides[-1]))

        value = map_views(producer.value, along_rows)
    return replace(loop, value=loop.value.substitute(lambda x: value if x == read else load(x)))
