"""One direction of one recurrent layer, as one step over all of its time steps."""

from collections.abc import Sequence
from itertools import zip_longest

import torch

from bitlathe.graph.lowering.layers import dense_bias
from bitlathe.graph.lowering.pointwise import F32
from bitlathe.graph.lowering.rule import Rule, copied, dense, require, result_of
from bitlathe.graph.nodes import Call, Node, Recur
from bitlathe.graph.sizes import THREADS, quotient
from bitlathe.graph.views import View
from bitlathe.jit.targets import TARGETS
from bitlathe.kernels.cells import CELLS
from bitlathe.kernels.cpu.recurrent.launch import array_shapes, forward_pass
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
    steps = quotient(x.shape[0], states[0].shape[0])
    require(batches is None and steps is not None, "its sequences differ in length")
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
    require(not any(x and x.inputs == "u8" for x in kinds), "Python prepares its static inputs")
    problem = RecurrentProblem(cell, kinds, x.dtype, "cpu", False)
    choice, _ = RECURRENT.choose(problem)
    forward = forward_pass(TARGETS[choice.target], problem)

    matrices: list[View | None] = []
    for weight, header, bias in zip_longest(weights, headers, biases):
        matrices += (
            weight if header else dense(weight, F32, nodes),
            dense_bias(bias, F32, nodes),
            None,
        )
    given = [dense(x, F32, nodes), dense(states[0], F32, nodes)]
    arrays = array_shapes(forward, x.shape, states[0].shape, states[-1].shape)
    made = [View.new(F32, shape) for shape in arrays[len(given) :]]
    for initial, carried in zip(states, made, strict=False):
        copied(initial, carried, nodes).buffer.is_mutated = True
    first_rows = View.counting(0, (steps + 1,), (states[0].shape[0],))
    starts = copied(first_rows, View.new(torch.int64, first_rows.shape), nodes)
    sizes = steps, states[0].shape[0], x.shape[1], states[0].shape[1], states[-1].shape[1], THREADS
    operands = (starts, int(reverse), *matrices, *given, *made)
    nodes.append(Recur(tuple(made), forward, operands, sizes, choice))
    *finals, y = made[: len(states) + 1]
    for index, result in enumerate((y, *finals)):
        copied(result, result_of(call, index), nodes)
    return nodes


RULES: dict[str, Rule] = {"bitlathe::recurrent": _recurrent}
