"""Attention reads grouped heads itself, so models need not repeat them."""

from dataclasses import replace

from bitlathe.graph.nodes import Attend, Graph, Loop, Node
from bitlathe.graph.passes.loops import sole_loops
from bitlathe.graph.sizes import quotient
from bitlathe.graph.views import Buffer, Split, View, correspondence

_HEADS = 1


def share_heads(graph: Graph) -> Graph:
    loops = sole_loops(graph)

    def improved(node: Node) -> Node:
        if not isinstance(node, Attend):
            return node
        key, value = _unrepeated(node.key, loops), _unrepeated(node.value, loops)
        if key is None or value is None or key.shape[_HEADS] != value.shape[_HEADS]:
            return node
        if not isinstance(quotient(node.query.shape[_HEADS], key.shape[_HEADS]), int):
            return node
        return replace(node, key=key, value=value)

    return replace(graph, nodes=list(map(improved, graph.nodes)))


def _unrepeated(heads: View, loops: dict[Buffer, Loop]) -> View | None:
    """What `heads` was copied from, if the copy only repeated each head."""
    copy = loops.get(heads.buffer)
    if copy is None or copy.value.op != "load":
        return None
    split = correspondence(copy.out, heads)
    if not isinstance(split, Split) or split.axis != _HEADS:
        return None
    carry = correspondence(copy.out, heads.split(_HEADS, split.inner))
    if not callable(carry):
        return None
    source = carry(copy.value.detail)
    is_repeat = source.strides[_HEADS + 1] == 0 and source.strides[-1] == 1
    return source.arranged([0, _HEADS, 3, 4]) if is_repeat else None
