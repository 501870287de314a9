"""A pass on LoRAs."""

from dataclasses import replace

from bitlathe.graph.nodes import Graph, LowRank, Node, views_in


def group_adapters(graph: Graph) -> Graph:
    """The adapters of all layers on the same rows share their two steps, and so their barriers."""
    nodes: list[Node] = []
    groups: dict[object, tuple[int, LowRank]] = {}
    for node in graph.nodes:
        if isinstance(node, LowRank) and node.is_movable and _has_given_factors(node):
            key = node.x, node.layers[0].downs[0].dtype
            if key in groups:
                place, group = groups[key]
                group = LowRank(group.out + node.out, group.x, group.layers + node.layers)
                nodes[place], groups[key] = group, (place, group)
                continue
            groups[key] = len(nodes), node
        nodes.append(node)
    return replace(graph, nodes=nodes)


def _has_given_factors(node: LowRank) -> bool:
    return all(view.buffer.is_given for view in views_in(node.layers))
