"""Passes that remove work."""

from collections import Counter
from dataclasses import replace

from bitlathe.graph.nodes import Call, Graph, Loop
from bitlathe.graph.views import FAULT, Buffer, View


def prune(graph: Graph) -> Graph:
    """Drop what nothing needs."""
    needed, kept = set(graph.returned), []
    for node in reversed(graph.nodes):
        may_refuse = FAULT.buffer in node.reads
        if (
            may_refuse
            or (isinstance(node, Call) and node.has_effects)
            or not needed.isdisjoint(node.writes)
        ):
            needed.update(node.reads, (buffer for buffer in node.writes if buffer.is_mutated))
            kept.append(node)
    return replace(graph, nodes=kept[::-1])


def share_results(graph: Graph) -> Graph:
    """Run equal loops once. So layers with one input encode it once, and a mask is made once."""
    writers = Counter(buffer for node in graph.nodes for buffer in node.writes)
    made: dict[object, Buffer] = {}
    twins: dict[Buffer, Buffer] = {}

    def shared(view: View) -> View:
        return replace(view, buffer=twins[view.buffer]) if view.buffer in twins else view

    kept = []
    for node in graph.nodes:
        if any(buffer in twins for buffer in node.reads):
            node = node.mapped(shared)
        if isinstance(node, Loop) and node.is_movable:
            out, buffer = node.out, node.out.buffer
            if writers[buffer] == 1 and graph.is_private(buffer):
                work = node.value, node.encoding, out.shape, out.strides, out.offset
                if made.setdefault(work, buffer) is not buffer:
                    twins[buffer] = made[work]
                    continue
        kept.append(node)
    return replace(graph, nodes=kept)
