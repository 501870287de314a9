"""The backward pass of a recurrent layer: the fused time loop, then a few large products."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from bitlathe.dispatch import record
from bitlathe.kernels.problems.recurrent import Outcome
from bitlathe.kernels.reference.recurrent import float_product, unroll
from bitlathe.ops._operands import is_plain
from bitlathe.ops._recurrent_layer import Operands, layer_of, prepare


def unrolled(operands: Operands) -> tuple[Tensor, ...]:
    """The output and the final states, in operators that every transform can follow."""
    layer = layer_of(operands)
    y, states, _ = unroll(operands.cell, layer, list(map(float_product, layer.matrices)))
    return y, *states


def gradients(
    operands: Operands, incoming: Sequence[Tensor], needed: Sequence[bool], kept: Sequence[Tensor]
) -> list[Tensor | None]:
    """For each of `operands.tensors()` that is needed.

    Without the `kept` arrays the forward pass runs again. Quantized weights count as their float
    values, and rounding the activations as the identity.
    """
    operands, incoming = operands.in_float(), [each.contiguous() for each in incoming]
    choice, kernel, _ = prepare(operands, training=True)
    # Autograd may send zeros that have no memory, or a batch of gradients in one tensor.
    readable = all(map(is_plain, [*incoming, *operands.tensors(), *kept]))
    if kernel.backward is None or not readable or torch.is_grad_enabled():  # then torch follows
        pull_back = torch.func.vjp(lambda *t: unrolled(operands.holding(t)), *operands.tensors())[1]
        return [
            g if need else None for g, need in zip(pull_back(tuple(incoming)), needed, strict=True)
        ]

    record(replace(choice, op="recurrent_backward"))
    cell, layer = operands.cell, layer_of(operands)
    kept = kept or kernel.forward(layer).kept
    states, arrays = kernel.backward(layer, Outcome(incoming[0], incoming[1:], kept))
    arrays |= dict(zip(cell.kept, kept, strict=True), input=layer.x)
    runs = {"ih": (("a", range(cell.gates), "input"),), **cell.outer_products}
    hidden = layer.states[-1].shape[1]

    def of_input() -> Tensor:
        return arrays["a"] @ layer.matrices[0].data.float()

    def of_weight(matrix: str) -> Tensor:
        parts = [
            arrays[name][:, gates.start * hidden : gates.stop * hidden].T @ arrays[rows].float()
            for name, gates, rows in runs[matrix]
        ]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def of_bias(matrix: str) -> Tensor:
        return arrays[runs[matrix][0][0]].sum(0)

    makers: list[Callable[[], Tensor]] = [
        of_input,
        *(state.detach for state in states),
        *(partial(of_weight, matrix) for matrix in cell.matrices),
        *(partial(of_bias, matrix) for matrix in cell.matrices[: len(operands.biases)]),
    ]
    with torch.autocast("cpu", enabled=False):
        return [make() if need else None for make, need in zip(makers, needed, strict=True)]
