"""The LoRAs of a linear layer."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from bitlathe.graph.lowering.rule import Rule, dense, require, result_of
from bitlathe.graph.nodes import Adapters, Call, LowRank, Node
from bitlathe.graph.sizes import product
from bitlathe.graph.views import View


def _matrix(x: View) -> View:
    return replace(x, shape=(product(x.shape[:-1]), x.shape[-1]), strides=(x.shape[-1], 1))


def _low_rank(
    call: Call, x: View, downs: Sequence[View], ups: Sequence[View], scales: View
) -> list[Node]:
    require(x.dtype.is_floating_point, "its kernel is for floats")
    sizes = (size for factor in (*downs, *ups) for size in factor.shape)
    require(all(isinstance(size, int) for size in sizes), "the sizes of its factors vary")
    nodes: list[Node] = []
    dtype = downs[0].dtype if len({down.dtype for down in downs}) == 1 else torch.float32
    downs, ups = (tuple(dense(factor, dtype, nodes) for factor in side) for side in (downs, ups))
    adapters = Adapters(downs, ups, dense(scales, torch.float32, nodes))
    rows = _matrix(dense(x, x.dtype, nodes))
    return [*nodes, LowRank((_matrix(result_of(call)),), rows, (adapters,))]


RULES: dict[str, Rule] = {"bitlathe::low_rank": _low_rank}
