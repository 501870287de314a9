"""An expression as the epilogue of a convolution whose output is channels-last."""

from collections.abc import Callable
from dataclasses import dataclass

from bitlathe.jit.types import F32
from bitlathe.jit.values import Value
from bitlathe.kernels.cpu.conv.output import Stripe
from bitlathe.kernels.cpu.fused.evaluate import Row
from bitlathe.kernels.cpu.fused.product import finish, operands_of
from bitlathe.kernels.expressions import Expression


@dataclass(frozen=True)
class ConvEpilogue:
    """The `operand` slot leads to a table of each operand's address, and 1 if it lies as the
    output does or 0 if all pixels share it."""

    value: Expression

    def __call__(self, stripe: Stripe) -> Callable[[Value, Value], Value]:
        frame, operands = stripe.box.frame, operands_of(self.value)
        bias, table = stripe.per_channel("bias", stripe.type).to(F32), frame.table("operand")
        starts = [
            (Row(operand, (table + 2 * n).load(), frame.v.index(1)), (table + (2 * n + 1)).load())
            for n, operand in enumerate(operands)
        ]

        def finished(place: Value, totals: Value) -> Value:
            rows = [start.advanced(place * moves) for start, moves in starts]
            values = finish(self.value, totals + bias, rows, stripe.first, stripe.count)
            return values.to(stripe.type)

        return finished
