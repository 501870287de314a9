"""The steps of loops, of pooling, and of kernels that lowering has already bound."""

from dataclasses import replace

from bitlathe.formats.panels import BLOCK
from bitlathe.graph.nodes import (
    Invoke,
    Loop,
    Pool,
)
from bitlathe.graph.sizes import at_most, product, rounded_up
from bitlathe.graph.steps.operands import flat, operand_of, with_operands
from bitlathe.kernels.cpu.fused import loop, pooling
from bitlathe.kernels.steps import Scratch, Step, named
from bitlathe.kernels.tables import fused

_SHORT_ROW = 4


def loop_steps(node: Loop) -> list[Step]:
    node = _along_long_rows(node.coalesced())
    if len(node.out.shape) == 1:
        node = node.reframed(lambda view: view.inserted(0, 1))
    (*outer, length), encoding = node.out.shape, node.encoding
    value, sources = with_operands(node.value)
    views, out = [node.out, *sources], operand_of(0, node.out)
    if length == 1:
        out = replace(out, step=1)
    choice, code = fused.LOOP.choose(
        loop.FusedLoop(value, out, encoding.arithmetic if encoding else None)
    )
    weight = encoding and encoding.weight
    head = named(
        loop.ARGUMENTS,
        rows=product(outer),
        length=length,
        axes=len(outer),
        scratch=encoding and Scratch(rounded_up(length, BLOCK) * 4),
        weight=weight and weight.packed,
        outputs=weight and weight.header.shape[0],
    )
    axes = [(size, *(view.strides[n] for view in views)) for n, size in enumerate(outer)]
    slots = head + flat((view, view.strides[-1]) for view in views) + flat(axes[::-1])
    is_small = at_most(node.out.elements, loop.WORTH_SHARING) or (node.needs_rows and outer == [1])
    return [Step(code, slots, [choice], bool(is_small))]


def _along_long_rows(node: Loop) -> Loop:
    """Strided lanes cost less than rows of a few elements, such as an image's three channels."""
    *outer, length = node.out.shape
    if (
        node.needs_rows
        or not outer
        or not at_most(length, _SHORT_ROW)
        or at_most(outer[-1], _SHORT_ROW)
    ):
        return node
    axes = [*range(len(outer) - 1), len(outer), len(outer) - 1]
    return node.reframed(lambda view: view.arranged(axes))


def pool_steps(node: Pool) -> list[Step]:
    x, out = node.x, node.out
    choice, code = fused.POOLING.choose(pooling.Pooling(x.dtype, node.averages, node.is_adaptive))
    axes = zip(
        x.shape[2:], out.shape[2:], node.taps, node.stride, node.padding, x.strides[2:], strict=True
    )
    slots = [x, out, *x.shape[:2], x.strides[0], int(node.counts_padding), *flat(axes)]
    return [Step(code, slots, [choice], bool(at_most(x.elements, loop.WORTH_SHARING)))]


def invoke_steps(node: Invoke) -> list[Step]:
    choice, code = fused.REDUCTION.choose(node.kernel)
    return [Step(code, node.slots, [choice], node.is_small)]
