"""One direction of one recurrent layer, over all of its steps.

Under `torch.func` it is the reference that runs.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from bitlathe.compat.torch import is_func_transform_active
from bitlathe.ops._memo import Memo
from bitlathe.ops._operands import is_plain, is_transformed
from bitlathe.ops._operator import Operator, Run
from bitlathe.ops._qweight import QWeight
from bitlathe.ops._recurrent_gradients import gradients, unrolled
from bitlathe.ops._recurrent_layer import Operands, check, prepare
from bitlathe.ops._recurrent_operator import RECURRENT_OP


def recurrent(operands: Operands) -> Sequence[Tensor]:
    """The output `[tokens, width]`, then the final states. All have the type of the input."""
    options = operands.cell, operands.descriptions()
    return _RECURRENT.call(_CALLS, options, operands.tensors(), operands)  # type: ignore[no-any-return]


class _Recurrent(Operator):
    """Its details are the `Operands`."""

    def is_usual(self, tensors: Sequence[Any], details: Operands) -> bool:
        return all(map(is_plain, tensors))

    def unusual(self, tensors: Sequence[Any], details: Operands) -> Any:
        check(details)
        if is_transformed() or is_func_transform_active():
            return unrolled(details.in_float())
        settings = details.batch_sizes, details.cell.key, details.descriptions(), details.reverse
        return RECURRENT_OP(tensors, *settings)

    def prepare(self, tensors: Sequence[Tensor], details: Operands, *, recorded: bool) -> Run:
        # Quantized layers keep no gates: they often run with gradients on, and seldom need any.
        in_float = not any(isinstance(weight, QWeight) for weight in details.weights)
        prepared = prepare(details, training=recorded and in_float)

        def run(*arguments: Any) -> Any:
            outcome = prepared.run(arguments[-1])
            return outcome if recorded else (outcome.y, *outcome.states)

        return run

    def forward(self, ctx: Any, run: Run, tensors: Sequence[Tensor], details: Operands) -> Any:
        y, states, kept = run(details)
        ctx.operands = details.holding([None] * len(tensors))  # type: ignore[list-item]
        # A layer that was quantized in inference mode has biases that autograd will not hold.
        ctx.save_for_backward(*[t.clone() if t.is_inference() else t for t in tensors], *kept)
        return y, *states

    def backward(self, ctx: Any, *incoming: Tensor) -> Sequence[Tensor | None]:
        needed, saved = ctx.needs_input_grad[:-3], [t.contiguous() for t in ctx.saved_tensors]
        operands = ctx.operands.holding(saved[: len(needed)])
        return gradients(operands, incoming, needed, saved[len(needed) :])


_RECURRENT, _CALLS = _Recurrent(), Memo[Run]()
