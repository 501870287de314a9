"""Finding the chains of nodes that can run on one band of rows at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial

import sympy

from bitlathe.graph.nodes import Attend, Banded, Graph, Linear, Loop, Node, map_views, views_in
from bitlathe.graph.sizes import COUNT, FIRST, Size, at_most, product, quotient, size_of
from bitlathe.graph.views import Buffer, View

FEWEST_ROWS = 128  # for a thread; fewer would not hide its fetching of all the weights


def in_bands(graph: Graph) -> list[Node]:
    """The graph's nodes, with each chain as one `Banded`.

    A chain has a *leader*, whose units it takes: attention's samples, or else a layer's rows.
    """
    nodes = graph.nodes
    if any(isinstance(node, Attend) and node.cache for node in nodes):
        return nodes  # it decodes, so nearly all of its calls have few rows
    for leader in (Attend, Linear):
        extents = dict.fromkeys(_extent(node) for node in nodes if isinstance(node, leader))
        for units, height in extents:
            if units != 1 and not at_most(product((units, height)), 2 * FEWEST_ROWS - 1):
                nodes = list(_chained(replace(graph, nodes=nodes), units, height, leader))
    return nodes


def _extent(node: Node) -> tuple[Size, Size]:
    """Its units, and the rows of each."""
    if isinstance(node, Attend):
        return node.query.shape[0], node.query.shape[2]
    return node.out[0].shape[0], 1


def _chained(graph: Graph, units: Size, height: Size, leader: type) -> Iterator[Node]:
    chains = [_Chain(units)]
    for node in graph.nodes:
        if not chains[-1].takes(node):
            chains.append(_Chain(units))
            if not chains[-1].takes(node):
                chains[-1].nodes.append(node)
                chains.append(_Chain(units))
    users: dict[Buffer, set[Node]] = graph.readers()
    for node in graph.nodes:
        for buffer in node.writes:
            users[buffer].add(node)
    for chain in chains:
        if len(chain.bands) < 2 or not any(isinstance(node, leader) for node in chain.nodes):
            yield from chain.nodes
            continue
        own = set(chain.nodes)
        between = [b for b in chain.written if graph.is_private(b) and users[b] <= own]
        out = [x for node in chain.nodes for x in views_in(node.out) if x.buffer not in between]
        yield Banded(tuple(out), tuple(chain.bands), units, height, frozenset(between))


class _Chain:
    """Each unit has its own stretch of every buffer that the chain writes, and touches no other."""

    def __init__(self, units: Size) -> None:
        self._units = units
        self.nodes: list[Node] = []
        self.bands: list[Node] = []  # those that it took, on `COUNT` units from `FIRST` on
        self.written: dict[Buffer, None] = {}
        self._strayed: set[Buffer] = set()  # some unit reads beyond its own stretch

    def takes(self, node: Node) -> bool:
        if not node.is_movable or (band := _on_band(node, self._units)) is None:
            return False
        strayed = {x.buffer for x in views_in(band) if not _keeps_apart(x, self._units)}
        if not self._strayed.isdisjoint(node.writes) or any(
            buffer in self.written or buffer in node.writes for buffer in strayed
        ):
            return False
        self.nodes.append(node)
        self.bands.append(band)
        self.written |= dict.fromkeys(node.writes)
        self._strayed |= strayed
        return True


def _on_band(node: Node, units: Size) -> Node | None:
    def cut(view: View, axis: int = 0) -> View:
        each = quotient(view.shape[axis], units)
        return view.narrowed(axis, FIRST * each, product((COUNT, each)))

    def divides(size: Size) -> bool:
        return quotient(size, units) is not None

    if isinstance(node, Linear) and divides(rows := node.out[0].shape[0]):
        width = node.encoded.shape[-1]
        encoded = replace(node.encoded, shape=(rows, width), strides=(width, 1))
        out, epilogue = map_views((node.out, node.epilogue), cut)
        return replace(node, out=out, epilogue=epilogue, encoded=cut(encoded))
    if isinstance(node, Attend) and node.cache is None and node.spans is None:
        batched = [*views_in((node.out, node.query, node.key, node.value, node.mask))]
        if all(view.shape[0] == units for view in batched):
            return node.mapped(lambda view: cut(view) if view in batched else view)
    if isinstance(node, Loop):
        loop = node.coalesced()
        out = loop.out
        for axis, size in enumerate(out.shape[: len(out.shape) - loop.needs_rows]):
            if divides(size) and product((size, out.strides[axis])) == out.buffer.elements:
                return loop.reframed(partial(cut, axis=axis))
    return None


def _keeps_apart(band: View, units: Size) -> bool:
    """Whether each unit of the view stays within its even share of the buffer."""
    if band.buffer.is_given or band.is_base or band.dtype != band.buffer.dtype:
        return False
    return _is_within(band.shape, band.strides, band.offset, quotient(band.buffer.elements, units))


@lru_cache(maxsize=4096)
def _is_within(shape: Sequence[Size], strides: Sequence[Size], offset: Size, share: Size) -> bool:
    if share is None:
        return False
    start = size_of(offset - FIRST * share)
    reach = sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    spare = sympy.sympify(size_of(COUNT * share - 1 - start - reach))
    return not spare.has(FIRST, COUNT) and bool(spare.is_nonnegative)
