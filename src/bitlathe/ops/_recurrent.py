"""One direction of one recurrent layer, over all of its steps.

The usual call goes straight to a kernel. One that a tracer or a tensor subclass has to see passes
through a registered operator, and `torch.func` follows the reference.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from bitlathe.dispatch import record
from bitlathe.kernels.cells import CELLS
from bitlathe.kernels.reference.recurrent import float_product, unroll
from bitlathe.ops._operands import is_observed, is_plain, is_transformed, readable
from bitlathe.ops._qweight import QWeight
from bitlathe.ops._recurrent_gradients import followed, gradients
from bitlathe.ops._recurrent_layer import Operands, check, layer_of, prepare
from bitlathe.ops._registry import define, weight_of


def recurrent(operands: Operands, *, spare_input: bool = False) -> Sequence[Tensor]:
    """The output `[tokens, width]`, then the final states. All have the type of the input.

    With `spare_input`, the output may be written over the input.
    """
    tensors = operands.tensors()
    if is_observed() or not all(map(is_plain, tensors)):
        check(operands)
        if is_transformed() or torch._C._are_functorch_transforms_active():
            return followed(operands.in_float())
        descriptions = [w._description if isinstance(w, QWeight) else "" for w in operands.weights]
        return traced(operands.cell.name, tensors, descriptions, *operands[-2:])
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _Recorded.apply(operands, *tensors)  # type: ignore[no-any-return,no-untyped-call]
    return _run(operands, spare_input=spare_input)[0]


def traced(
    cell: str,
    tensors: list[Tensor],
    descriptions: list[str],
    batch_sizes: Tensor | None,
    reverse: bool,
) -> Sequence[Tensor]:
    """`recurrent` as one node of a graph. A float weight has an empty description."""
    return RECURRENT_OP(tensors, batch_sizes, cell, "\n".join(descriptions), reverse)  # type: ignore[no-any-return]


def _run(
    operands: Operands, *, training: bool = False, spare_input: bool = False
) -> tuple[list[Tensor], Sequence[Tensor]]:
    """The results, and what the backward pass would like to keep."""
    choice, kernel, layer = prepare(operands, training=training)
    record(choice)
    y, states, kept = kernel.forward(layer._replace(spare_input=True) if spare_input else layer)
    return [y, *states], kept


class _Recorded(Function):
    """Quantized layers keep no gates: they often run with gradients on, and seldom need any."""

    @staticmethod
    def forward(ctx: Any, operands: Operands, *tensors: Tensor) -> tuple[Tensor, ...]:
        in_float = not any(isinstance(weight, QWeight) for weight in operands.weights)
        results, kept = _run(operands, training=in_float)
        ctx.operands = operands.holding([None] * len(tensors))  # type: ignore[list-item]
        # A layer that was quantized in inference mode has biases that autograd will not hold.
        ctx.save_for_backward(*(t.clone() if t.is_inference() else t for t in tensors), *kept)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        needed, saved = ctx.needs_input_grad[1:], ctx.saved_tensors
        operands = ctx.operands.holding([each.contiguous() for each in saved[: len(needed)]])
        return None, *gradients(operands, incoming, needed, saved[len(needed) :])


def _operands(
    tensors: list[Tensor], batch_sizes: Tensor | None, name: str, descriptions: str, reverse: bool
) -> Operands:
    cell, rest = CELLS[name], (readable("operand", tensor) for tensor in tensors)
    x, states = next(rest), [next(rest) for _ in cell.states]
    pairs = zip(descriptions.split("\n"), rest, strict=False)
    weights = [weight_of(data, description) if description else data for description, data in pairs]
    return Operands(cell, x, states, weights, list(rest), batch_sizes, reverse)


def multiplied_rows(tensors: list[Tensor], *settings: Any) -> list[tuple[Tensor, Tensor]]:
    """For the arguments of `RECURRENT_OP`: each float weight, and all the rows that it meets.

    The final state counts too, since it is the one that the next call starts from.
    """
    if not tensors[1].shape[0]:
        return []
    operands = _operands(tensors, *settings).in_float()
    check(operands)
    layer = layer_of(operands)
    seen: list[list[Tensor]] = [[] for _ in layer.matrices]

    def product(index: int, rows: Tensor) -> Tensor:
        seen[index].append(rows)
        return float_product(layer.matrices[index])(rows)

    products = [partial(product, index) for index in range(len(seen))]
    seen[1].append(unroll(operands.cell, layer, products).states[0])
    return [(m.data, torch.cat(rows)) for m, rows in zip(layer.matrices, seen, strict=True)]


def _allocate(tensors: list[Tensor], batch_sizes: object, cell: str, *_: object) -> list[Tensor]:
    x, *states = tensors[: 1 + len(CELLS[cell].states)]
    return [x.new_empty(x.shape[0], states[0].shape[1]), *(x.new_empty(s.shape) for s in states)]


def _forward(tensors: list[Tensor], *settings: Any) -> list[Tensor]:
    if not tensors[1].shape[0]:
        return _allocate(tensors, *settings)
    return _run(_operands(tensors, *settings))[0]


def _allocate_gradients(incoming: list[Tensor], tensors: list[Tensor], *_: object) -> list[Tensor]:
    return [tensor.new_zeros(tensor.shape) for tensor in tensors if tensor.is_floating_point()]


def _backward(incoming: list[Tensor], tensors: list[Tensor], *settings: Any) -> list[Tensor]:
    if not tensors[1].shape[0]:
        return _allocate_gradients(incoming, tensors)
    needed = [tensor.is_floating_point() for tensor in tensors]
    with torch.no_grad():
        found = gradients(_operands(tensors, *settings), incoming, needed, ())
    pairs = zip(found, tensors, strict=True)
    return [each.to(tensor.dtype).contiguous() for each, tensor in pairs if each is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    tensors, batch_sizes, *ctx.settings = inputs
    ctx.save_for_backward(*tensors, batch_sizes)


def _differentiate(ctx: Any, incoming: list[Tensor]) -> tuple[Any, ...]:
    *tensors, batch_sizes = ctx.saved_tensors
    found = iter(_BACKWARD_OP(incoming, tensors, batch_sizes, *ctx.settings))
    return [next(found) if t.is_floating_point() else None for t in tensors], *[None] * 4


_SCHEMA = "Tensor[] operands, Tensor? batch_sizes, str cell, str descriptions, bool reverse"
RECURRENT_OP = define(f"recurrent({_SCHEMA}) -> Tensor[]", _forward, _allocate)
_BACKWARD_OP = define(
    f"recurrent_backward(Tensor[] incoming, {_SCHEMA}) -> Tensor[]", _backward, _allocate_gradients
)
torch.library.register_autograd(RECURRENT_OP, _differentiate, setup_context=_save)
