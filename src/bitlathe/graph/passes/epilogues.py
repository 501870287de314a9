"""Passes on matmuls and convolutions."""

from dataclasses import replace

from bitlathe.graph.nodes import Finishing, Graph, Linear, Loop, Node, map_views, views_in
from bitlathe.graph.views import correspondence
from bitlathe.kernels.expressions import load


def group_layers(graph: Graph) -> Graph:
    """Linear layers on the same encoded rows become one step, with one stream of weights."""
    nodes: list[Node] = []
    groups: dict[object, tuple[int, Linear]] = {}
    for node in graph.nodes:
        if isinstance(node, Linear) and node.is_movable and _has_given_weights(node):
            key = node.encoded.buffer, node.dtype
            if key in groups:
                place, group = groups[key]
                nodes[place] = group = replace(
                    group,
                    out=group.out + node.out,
                    weights=group.weights + node.weights,
                    biases=group.biases + node.biases,
                )
                groups[key] = place, group
                continue
            groups[key] = len(nodes), node
        nodes.append(node)
    return replace(graph, nodes=nodes)


def _has_given_weights(layer: Linear) -> bool:
    return all(view.buffer.is_given for view in views_in((layer.weights, layer.biases)))


def fuse_epilogues(graph: Graph) -> Graph:
    """A pointwise loop that alone reads a layer's result is done while that is in registers."""
    readers, nodes = graph.readers(), dict(zip(graph.nodes, graph.nodes, strict=True))
    for layer in reversed(graph.nodes):  # of two layers that meet in a sum, the later takes it
        if not isinstance(layer, Finishing) or len(layer.out) > 1 or not layer.is_movable:
            continue
        buffer = layer.out[0].buffer
        if not graph.is_private(buffer) or len(readers[buffer]) != 1:
            continue
        (original,) = readers[buffer]
        loop = nodes.get(original)  # another layer may have taken it, or it is a layer that moved
        if isinstance(loop, Loop) and not loop.needs_rows and (fused := _finished(layer, loop)):
            nodes[original] = fused
            del nodes[layer]
    return replace(graph, nodes=list(nodes.values()))


def _finished(layer: Finishing, loop: Loop) -> Finishing | None:
    loop, (matrix,) = loop.coalesced(), layer.out
    reads = [view for view in loop.value.sources if view.buffer is matrix.buffer]
    if len(reads) != 1 or not reads[0].is_whole:
        return None
    carry = correspondence(reads[0], matrix)
    if not callable(carry):
        return None
    out, others = carry(loop.out), [carry(x) for x in loop.value.sources if x != reads[0]]
    if not layer.can_finish(out, others):
        return None
    value, totals = map_views(loop.value, carry), carry(reads[0])
    epilogue = value.substitute(lambda x: layer.epilogue if x == totals else load(x))
    return replace(layer, out=(out,), epilogue=epilogue)
