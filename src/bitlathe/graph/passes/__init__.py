"""Each pass takes a graph and returns a better one that gives the same results."""

from collections.abc import Callable

from bitlathe.graph.nodes import Graph
from bitlathe.graph.passes.codes import keep_codes, narrow_shortcuts
from bitlathe.graph.passes.epilogues import fuse_epilogues, group_layers
from bitlathe.graph.passes.heads import narrow_attention, share_heads
from bitlathe.graph.passes.loops import fuse_pointwise, fuse_rows
from bitlathe.graph.passes.low_rank import group_adapters
from bitlathe.graph.passes.spelled_out import find_attention
from bitlathe.graph.passes.tidying import prune, share_results

PASSES: tuple[Callable[[Graph], Graph], ...] = (
    prune,
    share_results,
    share_heads,
    fuse_pointwise,
    find_attention,
    prune,
    share_results,
    narrow_attention,
    group_layers,
    group_adapters,
    fuse_epilogues,
    fuse_rows,
    prune,
    keep_codes,
    narrow_shortcuts,
)


def optimize(graph: Graph) -> Graph:
    for improve in PASSES:
        graph = improve(graph)
    return graph
