"""Passes over attention."""

from dataclasses import replace

from bitlathe.formats.pages import CACHE_FORMATS
from bitlathe.graph.nodes import Attend, Graph, Linear, Loop, Node
from bitlathe.graph.passes.loops import sole_loops
from bitlathe.graph.sizes import quotient
from bitlathe.graph.views import Buffer, Split, View, correspondence

_HEADS = 1


def narrow_attention(graph: Graph) -> Graph:
    """Where linear layers round their inputs, attention does too: int16 is twice as fast."""
    if not any(isinstance(x, Linear) and x.arithmetic.is_integer for x in graph.nodes):
        return graph
    nodes = [
        replace(node, format=CACHE_FORMATS["int16"])
        if isinstance(node, Attend) and node.cache is None
        else node
        for node in graph.nodes
    ]
    return replace(graph, nodes=nodes)


def share_heads(graph: Graph) -> Graph:
    """Attention reads grouped heads itself, so models need not repeat them."""
    loops = sole_loops(graph)

    def improved(node: Node) -> Node:
        if not isinstance(node, Attend) or node.cache or not (node.key and node.value):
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
