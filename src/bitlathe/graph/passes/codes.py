"""Images between static convolutions as int8 codes.

Such a convolution rounds its input to the levels of a calibrated range. Whatever makes the image
can do that instead, and store a quarter of the bytes.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial, reduce

import torch

from bitlathe.graph.nodes import Convolve, Graph, Loop, Node, Pool, views_in
from bitlathe.graph.views import Buffer, View
from bitlathe.kernels.expressions import Expression, Totals, apply, from_code, load, to_code

_LINEAR = ("add", "sub", "mul", "neg", "cast")


def keep_codes(graph: Graph) -> Graph:
    """Residuals are added from the codes too, so they are rounded where eager ones are not."""
    readers, writers = graph.readers(), defaultdict[Buffer, list[Node]](list)
    for node in graph.nodes:
        for buffer in node.writes:
            writers[buffer].append(node)

    def with_pooled(image: Buffer) -> list[Buffer]:
        """With what it is the maximum of, since rounding keeps order. Empty if it stays float."""
        if not writers[image] or not graph.is_private(image):
            return []
        pool = writers[image][0]
        if isinstance(pool, Pool) and not pool.averages and readers[pool.x.buffer] == {pool}:
            earlier = with_pooled(pool.x.buffer)
            return earlier and [image, *earlier]
        return [image] if all(map(_can_round, writers[image])) else []

    takers = defaultdict[Buffer, list[Convolve]](list)
    for node in graph.nodes:
        if isinstance(node, Convolve) and node.x_range and node.x_range.buffer.is_given:
            takers[node.x.buffer].append(node)
    prologue, codings = list[Node](), dict[Buffer, _Coding]()
    for image, layers in takers.items():
        served = all(_can_take_codes(x, image, layers) for x in readers[image])
        if served and (images := with_pooled(image)):
            ends = _range_for(layers, prologue)
            codings |= {x: _Coding(Buffer(torch.int8, x.elements), ends) for x in images}
    return replace(graph, nodes=[*prologue, *(_recoded(node, codings) for node in graph.nodes)])


def narrow_shortcuts(graph: Graph) -> Graph:
    """A projected shortcut has no calibrated range, so it waits for its sum in bfloat16.

    That sum is rounded to codes, whose step is far coarser.
    """
    readers = graph.readers()
    layers = (x for x in graph.nodes if isinstance(x, Convolve) and x.x.dtype == torch.int8)
    halves = {
        image: Buffer(torch.bfloat16, image.elements)
        for layer in layers
        for image in layer.writes
        if image.dtype == torch.float32 and layer.out[0].is_whole and graph.is_private(image)
        if all(_is_linear_in(reader, image) for reader in readers[image])
    }

    def half(view: View) -> View:
        return replace(view, buffer=halves[view.buffer], dtype=torch.bfloat16)

    def read(x: object) -> Expression:
        return load(half(x)).to(x.dtype) if isinstance(x, View) and x.buffer in halves else load(x)

    def changed(node: Node) -> Node:
        if not isinstance(node, Convolve):
            return node
        (out,), epilogue = node.out, node.epilogue.substitute(read)
        if out.buffer in halves:
            out, epilogue = half(out), epilogue.to(torch.bfloat16)
        return replace(node, out=(out,), epilogue=epilogue)

    return replace(graph, nodes=[*map(changed, graph.nodes)]) if halves else graph


def _is_linear_in(node: Node, image: Buffer) -> bool:
    if not (isinstance(node, Convolve) and node.out[0].dtype == torch.int8 and _keeps_types(node)):
        return False
    is_multiplied = image in (node.x.buffer, node.weight.buffer)
    return not is_multiplied and _uses(node.epilogue, image).issubset(_LINEAR)


@dataclass(frozen=True)
class _Coding:
    codes: Buffer
    range: View

    def view(self, floats: View) -> View:
        return replace(floats, buffer=self.codes, dtype=torch.int8)

    def ends(self, like: View) -> list[Expression]:
        return [load(_end(self.range, n).expanded(like.shape)) for n in (0, 1)]


def _can_round(node: Node) -> bool:
    is_plain = isinstance(node, Loop) and not node.needs_rows
    return _keeps_types(node) and (is_plain or isinstance(node, Convolve))


def _can_take_codes(node: Node, image: Buffer, takers: list[Convolve]) -> bool:
    if not (isinstance(node, Convolve) and node.problem.weights.static and _keeps_types(node)):
        return False
    if node.x.buffer is image and node not in takers:
        return False
    uses = _uses(node.epilogue, image)  # a quotient or a comparison would magnify the rounding
    return not uses or (uses.issubset(_LINEAR) and any(map(_sees_every_pixel, takers)))


def _uses(epilogue: Expression, image: Buffer) -> set[str]:
    """The operations that the image passes through, up to where it meets the totals."""

    def is_residual(x: Expression) -> bool:
        return Totals() not in x.sources and any(view.buffer is image for view in x.sources)

    return {x.op for x in (*epilogue.parts, epilogue) if any(map(is_residual, x.operands))}


def _sees_every_pixel(layer: Convolve) -> bool:
    """Calibration takes a layer's range from what it reads."""
    geometry = layer.problem.geometry
    return layer.x.is_whole and all(axis.stride <= axis.taps for axis in geometry.axes)


def _keeps_types(node: Node) -> bool:
    """It reads no image's bits as another type's."""
    return all(x.dtype == x.buffer.dtype or x.buffer.is_given for x in views_in(node))


def _end(ends: View, index: int) -> View:
    return ends.narrowed(0, index, 1).arranged([])


def _range_for(takers: list[Convolve], prologue: list[Node]) -> View:
    """One that covers them all. It is read from their weights in every call."""
    ranges = [node.x_range for node in takers if node.x_range is not None]
    has_zero_point = all(node.problem.route.has_zero_point for node in takers)
    if len(ranges) == 1 and has_zero_point:
        return ranges[0]
    low, high = (
        reduce(partial(apply, op), (load(_end(ends, n)) for ends in ranges))
        for n, op in enumerate(("minimum", "maximum"))
    )
    if not has_zero_point:
        high = apply("maximum", -low, high)
        low = -high
    both = View.new(torch.float32, (2,))
    prologue += [Loop(_end(both, n), end).squeezed() for n, end in enumerate((low, high))]
    return both


def _recoded(node: Node, codings: dict[Buffer, _Coding]) -> Node:
    def read(x: object) -> Expression:
        if isinstance(x, View) and (coding := codings.get(x.buffer)):
            return from_code(load(coding.view(x)), *coding.ends(x)).to(x.dtype)
        return load(x)

    def written(out: View, value: Expression) -> tuple[View, Expression]:
        coding, value = codings.get(out.buffer), value.substitute(read)
        if coding is None:
            return out, value
        return coding.view(out), to_code(value.to(torch.float32), *coding.ends(out))

    if codings.keys().isdisjoint((*node.reads, *node.writes)):
        return node
    if isinstance(node, Loop):
        return Loop(*written(node.out, node.value))
    if isinstance(node, Pool):
        return node.mapped(lambda view: codings[view.buffer].view(view))
    assert isinstance(node, Convolve)
    if coding := codings.get(node.x.buffer):
        node = replace(node, x=coding.view(node.x), x_range=coding.range)
    out, epilogue = written(node.out[0], node.epilogue)
    return replace(node, out=(out,), epilogue=epilogue)
