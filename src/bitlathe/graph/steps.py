"""From nodes to steps: a kernel, and the slots of its argument block."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import singledispatch
from typing import Any

import sympy
import torch

from bitlathe.dispatch import Choice
from bitlathe.formats.pages import PAGE, HeadLayout
from bitlathe.formats.panels import BLOCK, Panels
from bitlathe.graph.nodes import (
    Attend,
    Invoke,
    Linear,
    Lookup,
    Loop,
    Multiply,
    MultiplyGroups,
    Node,
    Pool,
)
from bitlathe.graph.sizes import THREADS, Size, at_most, product, rounded_up, size_of
from bitlathe.graph.views import COUNTER, View
from bitlathe.jit.targets import TARGETS
from bitlathe.kernels.cpu import linear, lookup
from bitlathe.kernels.cpu.attention import GeneratedAttention, InCache, InScratch
from bitlathe.kernels.cpu.fused import loop, pooling
from bitlathe.kernels.cpu.fused.control import ForEachGroup
from bitlathe.kernels.cpu.linear import MatrixSlots
from bitlathe.kernels.cpu.matmul import most_streamed_rows
from bitlathe.kernels.expressions import Expression, Operand, load
from bitlathe.kernels.problems.attention import AttentionProblem
from bitlathe.kernels.problems.linear import LookupProblem
from bitlathe.kernels.steps import WORTH_SHARING, Code, Scratch, Slot, Step, named
from bitlathe.kernels.tables import fused
from bitlathe.kernels.tables.attention import ATTENTION
from bitlathe.kernels.tables.lookup import EMBEDDING

_SHORT_ROW = 4


def scratch(thread_bytes: Size) -> View:
    return View.new(torch.uint8, (product((THREADS, thread_bytes)),))


def _placed(slot: Slot) -> Slot:
    """A kernel's scratch memory becomes a buffer of the plan."""
    if not isinstance(slot, Scratch):
        return slot
    return View.new(torch.uint8, (size_of(THREADS * slot.thread_bytes + slot.shared_bytes),))


def with_operands(value: Expression) -> tuple[Expression, list[View]]:
    """The expression as a kernel knows it, and the views that its operands stand for."""
    views = [source for source in value.sources if isinstance(source, View)]
    operands = {view: _operand(number, view) for number, view in enumerate(views, start=1)}
    return value.substitute(lambda source: load(operands.get(source, source))), views


def _operand(number: int, view: View) -> Operand:
    step = view.strides[-1] if view.strides[-1] in (0, 1) else None
    return Operand(number, view.dtype, step, view.buffer is COUNTER)


def _flat(rows: Iterable[Iterable[Slot]]) -> list[Slot]:
    return [slot for row in rows for slot in row]


@singledispatch
def steps_for(node: Node) -> list[Step]:
    raise NotImplementedError(type(node))


@steps_for.register
def _loop(node: Loop) -> list[Step]:
    node = _along_long_rows(node.coalesced())
    if len(node.out.shape) == 1:
        node = node.reframed(lambda view: view.inserted(0, 1))
    (*outer, length), encoding = node.out.shape, node.encoding
    value, sources = with_operands(node.value)
    views, out = [node.out, *sources], _operand(0, node.out)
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
        scratch=encoding and scratch(rounded_up(length, BLOCK) * 4),
        weight=weight and weight.packed,
        outputs=weight and weight.header.shape[0],
    )
    axes = [(size, *(view.strides[n] for view in views)) for n, size in enumerate(outer)]
    slots = head + _flat((view, view.strides[-1]) for view in views) + _flat(axes[::-1])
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


@steps_for.register
def _linear(node: Linear) -> list[Step]:
    rows, columns = node.out[0].shape[0], node.weights[0].header.shape[1]
    (epilogue, operands), few = (
        with_operands(node.epilogue),
        at_most(rows, most_streamed_rows(node.arithmetic.weights)),
    )
    kernel = linear.Linear(node.arithmetic, node.dtype, epilogue, few_rows=few, is_encoded=True)
    layers = [
        linear.Layer(MatrixSlots(weight.packed), out.shape[1], MatrixSlots(out, *out.strides), bias)
        for out, weight, bias in zip(node.out, node.weights, node.biases, strict=True)
    ]
    matrices = [MatrixSlots(view, *view.strides) for view in operands]
    target, x = TARGETS[node.choice.target], MatrixSlots(node.encoded)
    step = kernel.step(target, x, rows, columns, layers, matrices)
    notes = [f"{len(layers)} layers together"] * (len(layers) > 1)
    choice = with_epilogue(node.choice, epilogue, *notes)
    return [replace(step, slots=[*map(_placed, step.slots)], choices=[choice] * len(layers))]


@steps_for.register
def _multiply(node: Multiply) -> list[Step]:
    (out,), (epilogue, operands) = node.out, with_operands(node.epilogue)
    instances, rows, columns = node.x.shape
    kernel = linear.Linear(
        node.arithmetic,
        node.x.dtype,
        epilogue,
        node.source,
        at_most(rows, most_streamed_rows(node.arithmetic.weights)),
        by_bands=True,
    )
    x, weights = (
        MatrixSlots(m, m.strides[1], m.strides[2], m.strides[0]) for m in (node.x, node.weights)
    )
    result, *matrices = (
        MatrixSlots(m, m.strides[0], m.strides[1], product((rows, m.strides[0])))
        for m in (out, *operands)
    )
    layers, target = [linear.Layer(weights, out.shape[1], result)], TARGETS[node.choice.target]
    step = kernel.step(target, x, rows, columns, layers, matrices, instances)
    choice = with_epilogue(node.choice, epilogue)
    return [replace(step, slots=[*map(_placed, step.slots)], choices=[choice], streams=None)]


@steps_for.register
def _multiply_groups(node: MultiplyGroups) -> list[Step]:
    """The product's own step is the template, with a symbol marking where its rows stand."""
    x, weights, (out, counters) = node.product.x, node.product.weights, node.out
    marked = x.narrowed(1, 0, rows := sympy.Dummy(integer=True, positive=True))
    (step,) = _multiply(replace(node.product, x=marked))
    places = (step.slots.index(slot) for slot in (rows, marked, out, weights))
    kernel = ForEachGroup(len(step.slots), tuple(places))  # type: ignore[arg-type]
    head = named(
        kernel.arguments,
        function=step.code,
        groups=weights.shape[0],
        ends=node.ends,
        rows=out.shape[0],
        counters=counters,
        x_stride=x.strides[1] * x.dtype.itemsize,
        out_stride=out.strides[0] * out.dtype.itemsize,
        matrix_stride=weights.strides[0] * weights.dtype.itemsize,
    )
    template = [0 if rows in getattr(slot, "free_symbols", ()) else slot for slot in step.slots]
    return [Step(Code(step.code.target, kernel), head + template, step.choices)]


def with_epilogue(choice: Choice, epilogue: Expression, *notes: str) -> Choice:
    then = [f"then {epilogue}"] * (str(epilogue) != "copy")
    return replace(choice, problem=", ".join([choice.problem, *notes, *then]))


@dataclass(frozen=True)
class _Decoding:
    problem: LookupProblem

    def generate(self, v: Any) -> None:
        lookup.generate(self.problem, v)


@steps_for.register
def _lookup(node: Lookup) -> list[Step]:
    header, count = node.weight.header, node.numbers.elements
    problem, layout = (
        LookupProblem(header.format, node.out.dtype, "cpu"),
        Panels(header.format, header.shape),
    )
    choice, _ = EMBEDDING.choose(problem)
    target = TARGETS[choice.target]
    slots = named(
        lookup.ARGUMENTS,
        weight=node.weight.packed,
        picks=node.numbers,
        out=node.out,
        count=count,
        rows=layout.rows,
        columns=layout.columns,
        matrix_bytes=layout.matrix_bytes,
    )
    is_small = bool(at_most(node.out.elements, loop.WORTH_SHARING))
    return [Step(Code(target.name, _Decoding(problem)), slots, [choice], is_small)]


@steps_for.register
def _attention(node: Attend) -> list[Step]:
    (batch, heads, _, depth), key, cache = node.query.shape, node.key or node.query, node.cache
    layout = HeadLayout(node.format, depth, node.out.shape[3])
    problem = AttentionProblem(
        layout,
        node.query.dtype,
        group=size_of(heads // (cache.key_heads if cache else key.shape[1])),
        scoring=node.scoring,
        mask_dtype=node.mask.dtype if node.mask else None,
        has_sinks=node.sinks is not None,
    )
    choice, kernel = ATTENTION.choose(problem)
    assert isinstance(kernel, GeneratedAttention)
    if cache is None:
        _, key_heads, keys, _ = key.shape
        size = product((batch, key_heads, rounded_up(keys, PAGE) // PAGE, layout.bytes))
        pages: InCache | InScratch = InScratch(View.new(torch.uint8, (size,)), keys, node.spans)
        is_small = at_most(product((node.query.elements, keys)), WORTH_SHARING // 4)
    else:
        pages, is_small = InCache(cache.runs, cache.runs.shape[0], cache.shelf, cache.offset), False
    attend = kernel.attend_step(node.query, pages, node.mask, node.sinks, node.out)
    slots = list(map(_placed, attend.slots))
    steps = [replace(attend, slots=slots, choices=[choice], is_small=bool(is_small))]
    if node.key is not None:
        store = kernel.store_step(node.key, node.value, pages)
        steps.insert(0, replace(store, is_small=bool(at_most(key.elements, loop.WORTH_SHARING))))
    return steps


@steps_for.register
def _pool(node: Pool) -> list[Step]:
    x, out = node.x, node.out
    choice, code = fused.POOLING.choose(pooling.Pooling(x.dtype, node.averages))
    axes = zip(
        x.shape[2:], out.shape[2:], node.taps, node.stride, node.padding, x.strides[2:], strict=True
    )
    slots = [x, out, *x.shape[:2], x.strides[0], int(node.counts_padding), *_flat(axes)]
    return [Step(code, slots, [choice], bool(at_most(x.elements, loop.WORTH_SHARING)))]


@steps_for.register
def _invoke(node: Invoke) -> list[Step]:
    choice, code = fused.REDUCTION.choose(node.kernel)
    return [Step(code, node.slots, [choice], node.is_small)]
