"""The steps of matrix products and of embeddings."""

from dataclasses import dataclass, replace
from typing import Any

import sympy

from bitlathe.formats.panels import Panels
from bitlathe.graph.nodes import (
    Linear,
    Lookup,
    Multiply,
    MultiplyGroups,
)
from bitlathe.graph.sizes import at_most, product
from bitlathe.graph.steps.operands import with_epilogue, with_operands
from bitlathe.jit.targets import TARGETS
from bitlathe.kernels.cpu import linear, lookup
from bitlathe.kernels.cpu.fused import loop
from bitlathe.kernels.cpu.fused.control import ForEachGroup
from bitlathe.kernels.cpu.linear import MatrixSlots
from bitlathe.kernels.cpu.matmul import most_streamed_rows
from bitlathe.kernels.problems.linear import LookupProblem
from bitlathe.kernels.steps import Code, Step, named
from bitlathe.kernels.tables.lookup import EMBEDDING


def linear_steps(node: Linear) -> list[Step]:
    rows, columns = node.out[0].shape[0], node.weights[0].header.shape[1]
    epilogue, operands = with_operands(node.epilogue)
    few = at_most(rows, most_streamed_rows(node.arithmetic.weights))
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
    return [replace(step, choices=[choice] * len(layers))]


def multiply_steps(node: Multiply) -> list[Step]:
    (out,), (epilogue, operands) = node.out, with_operands(node.epilogue)
    instances, rows, columns = node.x.shape
    few = at_most(rows, most_streamed_rows(node.arithmetic.weights))
    kernel = linear.Linear(node.arithmetic, node.x.dtype, epilogue, node.source, few, by_bands=True)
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
    return [replace(step, choices=[choice], streams=None)]


def group_steps(node: MultiplyGroups) -> list[Step]:
    """The product's own step is the template, with a symbol marking where its rows stand."""
    x, weights, (out, counters) = node.product.x, node.product.weights, node.out
    marked = x.narrowed(1, 0, rows := sympy.Dummy(integer=True, positive=True))
    (step,) = multiply_steps(replace(node.product, x=marked))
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


@dataclass(frozen=True)
class _Decoding:
    problem: LookupProblem

    def generate(self, v: Any) -> None:
        lookup.generate(self.problem, v)


def lookup_steps(node: Lookup) -> list[Step]:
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
