"""From traced operators to nodes that have kernels. Rules match operators, never modules."""

from dataclasses import replace

from bitlathe.graph.lowering import (
    convolutions,
    images,
    indexing,
    layers,
    low_rank,
    norms,
    pointwise,
    products,
    recurrent,
    reductions,
    resizing,
    scans,
    scatters,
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
        scatters,
        recurrent,
        norms,
        layers,
        products,
        low_rank,
        images,
        resizing,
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
        call = replace(node, out=node.args[:1], has_effects=False) if node.writes_part else node
        require_served(call)
        if all(out is None or out.elements == 0 for out in call.out):
            return []
        return rule(call, *call.arguments().values())
    except DeclinedError as declined:
        return [replace(node, reason=str(declined))]
