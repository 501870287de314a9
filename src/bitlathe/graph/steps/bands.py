"""The one step of a chain that runs in bands. Its nodes' steps are templates, which it patches."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache

import sympy

from bitlathe.compat.dynamo import FloorDiv, Max, Min
from bitlathe.dispatch import Choice
from bitlathe.graph.arena import place
from bitlathe.graph.bands import FEWEST_ROWS
from bitlathe.graph.nodes import Banded, Node, views_in
from bitlathe.graph.sizes import COUNT, FIRST, THREADS, Size, product, quotient, rounded_up, size_of
from bitlathe.graph.steps.operands import flat
from bitlathe.graph.views import COUNTER, Buffer, View
from bitlathe.jit.scratch import ALIGNMENT
from bitlathe.jit.types import I64
from bitlathe.kernels.cpu.fused import bands
from bitlathe.kernels.cpu.fused.bands import Variable
from bitlathe.kernels.cpu.matmul import BAND_ROWS
from bitlathe.kernels.steps import Code, Scratch, Slot, Step, named

Terms = dict[Variable, Size]  # what to multiply each by, and add to a slot


def banded_steps(node: Banded, steps_of: Callable[[Node], list[Step]]) -> list[Step]:
    steps = [step for each in node.nodes for step in steps_of(each)]
    offsets, unit_bytes = _placed_between(node, steps)
    body: list[Slot] = []
    for step in steps:
        template, terms = zip(*(_template(slot, offsets) for slot in step.slots), strict=True)
        patches = [
            named(bands.PATCH, slot=slot, variable=int(variable), factor=factor)
            for slot, each in enumerate(terms)
            for variable, factor in each.items()
            if factor != 0
        ]
        body += named(bands.ENTRY, function=step.code, slots=len(template), patches=len(patches))
        body += [*template, *flat(patches)]

    wanted = (slot for step in steps for slot in step.slots if isinstance(slot, Scratch))
    scratch_bytes = max((each.thread_bytes + each.shared_bytes for each in wanted), default=0)
    block_bytes = max(len(step.slots) for step in steps) * I64.size
    block_bytes, scratch_bytes = (rounded_up(n, ALIGNMENT) for n in (block_bytes, scratch_bytes))
    band, fewest = (_units_in(rows, node.height) for rows in (BAND_ROWS, FEWEST_ROWS))
    between_bytes = product((Min(node.units, THREADS * band), unit_bytes))
    head = named(
        bands.ARGUMENTS,
        steps=len(steps),
        units=node.units,
        band=band,
        fewest=fewest,
        memory=Scratch(bands.thread_bytes(block_bytes, scratch_bytes), between_bytes),
        block_bytes=block_bytes,
        scratch_bytes=scratch_bytes,
        unit_bytes=unit_bytes,
    )
    target, unit = steps[0].code.target, "rows" if node.height == 1 else "samples"
    own = Choice("bands", "bands.native", target, f"{len(steps)} steps on each band of {unit}")
    choices = [own, *flat(step.choices for step in steps)]
    return [Step(Code(target, bands.ByBands()), head + body, choices, claims=True)]


def _units_in(rows: int, height: Size) -> Size:
    """At least one."""
    return size_of(Max(1, FloorDiv(sympy.Integer(rows), Max(1, height))))


def _placed_between(node: Banded, steps: list[Step]) -> tuple[dict[Buffer, Size], Size]:
    """The offset of each buffer that only a band at a time needs, and their size, for one unit."""
    of_unit: dict[Buffer, Buffer] = {}
    uses = [dict.fromkeys(view.buffer for view in views_in(step.slots)) for step in steps]
    for buffer in flat(uses):
        *_, elements_of_unit = _terms_of(buffer.elements)
        if buffer in node.between:
            of_unit[buffer] = Buffer(buffer.dtype, quotient(buffer.elements, node.units))
        elif elements_of_unit != 0:  # a step made it for itself
            of_unit[buffer] = Buffer(buffer.dtype, elements_of_unit)
    offsets, size = place([[of_unit[b] for b in used if b in of_unit] for used in uses])
    return {buffer: offsets[each] for buffer, each in of_unit.items()}, size


def _template(slot: Slot, offsets: Mapping[Buffer, Size]) -> tuple[Slot, Terms]:
    if isinstance(slot, Scratch):
        return 0, {Variable.SCRATCH: 1}
    if not isinstance(slot, View):
        constant, first, count = _terms_of(slot)
        return constant, {Variable.FIRST: first, Variable.COUNT: count}
    start, first, _ = _terms_of(slot.offset)
    itemsize = 1 if slot.buffer is COUNTER else slot.dtype.itemsize
    if slot.buffer in offsets:  # those are for one unit, and grow with the band
        terms = {Variable.BETWEEN: 1, Variable.COUNT: offsets[slot.buffer]}
        return product((start, itemsize)), terms
    return replace(slot, offset=start), {Variable.FIRST: product((first, itemsize))}


def _terms_of(slot: Slot) -> tuple[Slot, Size, Size]:
    """Its constant part, and its factors of `FIRST` and `COUNT`."""
    return _coefficients(slot) if isinstance(slot, sympy.Expr) else (slot, 0, 0)


@lru_cache(maxsize=4096)
def _coefficients(size: sympy.Expr) -> tuple[Size, Size, Size]:
    first, count = size.coeff(FIRST), size.coeff(COUNT)
    parts = size_of(size - first * FIRST - count * COUNT), size_of(first), size_of(count)
    assert not any(sympy.sympify(part).has(FIRST, COUNT) for part in parts), size
    return parts
