"""One direction of one recurrent layer, as one step over all of its time steps."""

from collections.abc import Sequence
from itertools import zip_longest

import torch

from bitlathe.formats.weights import WeightFormat
from bitlathe.graph.lowering.layers import dense_bias
from bitlathe.graph.lowering.pointwise import F32
from bitlathe.graph.lowering.rule import Rule, copied, dense, invoke, require, result_of
from bitlathe.graph.nodes import Call, Node, Recur
from bitlathe.graph.sizes import THREADS, Size, quotient
from bitlathe.graph.views import FAULT, View
from bitlathe.jit.targets import TARGETS
from bitlathe.kernels.cells import CELLS
from bitlathe.kernels.cpu.recurrent.launch import array_shapes, forward_pass
from bitlathe.kernels.cpu.recurrent.preparation import Compensation, OntoGrid, StepStarts
from bitlathe.kernels.problems.recurrent import RecurrentProblem
from bitlathe.kernels.tables.recurrent import RECURRENT
from bitlathe.ops._recurrent_layer import check_shapes, product_for
from bitlathe.ops._registry import header_of


def _recurrent(
    call: Call, tensors: Sequence[View], batches: View | None, name: str, text: str, reverse: bool
) -> list[Node]:
    cell, nodes, rest = CELLS[name], list[Node](), iter(tensors)
    x, states = next(rest), [next(rest) for _ in cell.states]
    headers = [header_of(line) if line else None for line in text.split("\n")]
    weights, biases = [next(rest) for _ in headers], list(rest)
    steps, starts = _schedule(x.shape[0], states[0].shape[0], batches, nodes)
    require(x.dtype.is_floating_point, "its kernel is for floats")
    shapes = [(header or weight).shape for header, weight in zip(headers, weights, strict=True)]
    try:
        check_shapes(cell, x.shape, [s.shape for s in states], shapes, [b.shape for b in biases])
    except ValueError as error:
        require(False, str(error))
    kinds = tuple(
        product_for(cell, matrix, header, "cpu") if header else None
        for matrix, header in zip(cell.matrices, headers, strict=True)
    )
    problem = RecurrentProblem(cell, kinds, x.dtype, "cpu", False)
    choice, _ = RECURRENT.choose(problem)
    forward = forward_pass(TARGETS[choice.target], problem)

    matrices: list[View | None] = []
    for weight, shape, kind, bias in zip_longest(weights, shapes, kinds, biases):
        bias = dense_bias(bias, F32, nodes)
        if kind and kind.inputs == "u8":
            matrices += _static_matrix(weight, kind.weights, shape, bias, nodes)
        else:
            matrices += weight if kind else dense(weight, F32, nodes), bias, None
    given = [dense(x, F32, nodes), dense(states[0], F32, nodes)]
    if (grid := matrices[5]) is not None:  # that of `hh`
        h, length = View.new(F32, states[0].shape), states[0].elements
        nodes.append(invoke(OntoGrid(), (h,), length, x=given[1], grid=grid, out=h, length=length))
        given[1] = states[0] = h
    arrays = array_shapes(forward, x.shape, states[0].shape, states[-1].shape)
    made = [View.new(F32, shape) for shape in arrays[len(given) :]]
    for initial, carried in zip(states, made, strict=False):
        copied(initial, carried, nodes).buffer.is_mutated = True
    sizes = steps, states[0].shape[0], x.shape[1], states[0].shape[1], states[-1].shape[1], THREADS
    operands = (starts, int(reverse), *matrices, *given, *made)
    nodes.append(Recur(tuple(made), forward, operands, sizes, choice))
    *finals, y = made[: len(states) + 1]
    for index, result in enumerate((y, *finals)):
        copied(result, result_of(call, index), nodes)
    return nodes


def _schedule(
    tokens: Size, batch: Size, counts: View | None, nodes: list[Node]
) -> tuple[Size, View]:
    """The number of steps, and the first row of each."""
    if counts is None:
        steps = quotient(tokens, batch)
        require(steps is not None, "its rows are no whole number of steps")
        starts = View.new(torch.int64, (steps + 1,))
        return steps, copied(View.counting(0, starts.shape, (batch,)), starts, nodes)
    is_list = counts.dtype == torch.int64 and len(counts.shape) == 1 and counts.shape[0] != 0
    require(is_list, "its batch sizes are no list of int64")
    (steps,), counts = counts.shape, dense(counts, torch.int64, nodes)
    starts, sizes = View.new(torch.int64, (steps + 1,)), {"batch": batch, "tokens": tokens}
    slots = {"counts": counts, "starts": starts, "fault": FAULT, "steps": steps}
    nodes.append(invoke(StepStarts(), (starts,), 0, **slots, **sizes))
    return steps, starts


def _static_matrix(
    weight: View, format: WeightFormat, shape: Sequence[int], bias: View | None, nodes: list[Node]
) -> tuple[View, View, View]:
    """Its bytes, bias and grid. A plan keeps nothing derived from a weight, so calls redo it."""
    (outputs, columns), grid, folded = shape, View.new(F32, (2,)), View.new(F32, shape[:1])
    slots = {"weight": weight, "bias": bias, "outputs": outputs, "columns": columns}
    kernel, work = Compensation(format), outputs * columns
    nodes.append(invoke(kernel, (grid, folded), work, grid=grid, folded=folded, **slots))
    return weight, folded, grid


RULES: dict[str, Rule] = {"bitlathe::recurrent": _recurrent}
