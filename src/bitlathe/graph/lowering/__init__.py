"""From traced operators to nodes that have kernels. Rules match operators, never modules."""

from dataclasses import replace

from bitlathe.graph.lowering import (
    convolutions,
    images,
    indexing,
    layers,
    norms,
    pointwise,
    products,
    reductions,
    scans,
)
from bitlathe.graph.lowering.rule import DeclinedError, Rule, name_of, require_served
from bitlathe.graph.nodes import Call, Graph, Node

RULES: dict[str, Rule] = {
    name: rule
    for module in (
        pointwise,
        reductions,
        indexing,
        scans,
        norms,
        layers,
        products,
        images,
        convolutions,
    )
    for name, rule in module.RULES.items()
}


def lower(graph: Graph) -> Graph:
    nodes = [new for node in graph.nodes for new in _lowered(node)]
    return replace(graph, nodes=nodes)


def _lowered(node: Node) -> list[Node]:
    if not isinstance(node, Call) or (rule := RULES.get(name_of(node))) is None:
        return [node]
    try:
        require_served(node)
        if all(out is None or out.elements == 0 for out in node.out):
            return []
        return rule(node, *node.arguments().values())
    except DeclinedError as declined:
        return [replace(node, reason=str(declined))]
