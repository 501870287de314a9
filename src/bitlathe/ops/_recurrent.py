"""One direction of one recurrent layer, over all of its steps.

The usual call goes straight to a kernel. One that a tracer or a tensor subclass has to see passes
through a registered operator, and `torch.func` follows the reference.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from bitlathe.compat.torch import is_func_transform_active
from bitlathe.ops._memo import Memo
from bitlathe.ops._operands import is_observed, is_plain, is_transformed
from bitlathe.ops._qweight import QWeight
from bitlathe.ops._recurrent_gradients import gradients, unrolled
from bitlathe.ops._recurrent_layer import Operands, Prepared, check, prepare
from bitlathe.ops._recurrent_operator import RECURRENT_OP

_calls = Memo[Prepared]()


def recurrent(operands: Operands) -> Sequence[Tensor]:
    """The output `[tokens, width]`, then the final states. All have the type of the input."""
    cell, tensors, descriptions = operands.cell, operands.tensors(), operands.descriptions()
    recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    prepared = _calls.recall((cell, descriptions, recorded), tensors)
    if prepared is None:
        if is_observed() or not all(map(is_plain, tensors)):
            check(operands)
            if is_transformed() or is_func_transform_active():
                return unrolled(operands.in_float())
            settings = operands.batch_sizes, cell.name, descriptions, operands.reverse
            return RECURRENT_OP(tensors, *settings)  # type: ignore[no-any-return]
        # Quantized layers keep no gates: they often run with gradients on, and seldom need any.
        in_float = not any(isinstance(weight, QWeight) for weight in operands.weights)
        prepared = prepare(operands, training=recorded and in_float)
        _calls.keep((cell, descriptions, recorded), tensors, prepared)
    if recorded:
        return _run_recorded(prepared, operands, *tensors)
    y, states, _ = prepared.run(operands)
    return y, *states


class _Recorded(Function):
    @staticmethod
    def forward(
        ctx: Any, prepared: Prepared, operands: Operands, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        y, states, kept = prepared.run(operands)
        ctx.operands = operands.holding([None] * len(tensors))  # type: ignore[list-item]
        # A layer that was quantized in inference mode has biases that autograd will not hold.
        ctx.save_for_backward(*[t.clone() if t.is_inference() else t for t in tensors], *kept)
        return y, *states

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        needed, saved = ctx.needs_input_grad[2:], [t.contiguous() for t in ctx.saved_tensors]
        operands = ctx.operands.holding(saved[: len(needed)])
        return None, None, *gradients(operands, incoming, needed, saved[len(needed) :])


# `Function.apply` wraps this in checks that `recurrent` has already made.
_run_recorded: Callable[..., tuple[Tensor, ...]] = super(Function, _Recorded).apply
