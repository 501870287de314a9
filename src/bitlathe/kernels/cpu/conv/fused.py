"""The epilogue of `conv2d`: a bias, an activation, and rounding to the output's type."""

import struct
from collections.abc import Callable
from dataclasses import dataclass

from bitlathe.formats.qtypes import QINT8
from bitlathe.jit.types import F32, I8, I16, I32, Type
from bitlathe.jit.values import Value
from bitlathe.kernels.cpu.conv.output import Stripe
from bitlathe.kernels.cpu.elementwise.codes import round_to_codes
from bitlathe.kernels.cpu.elementwise.functions import evaluate
from bitlathe.kernels.formulas import FORMULAS
from bitlathe.kernels.problems.conv import Scales


def as_operand(scales: Scales) -> int:
    """Both scales in the one slot that an epilogue has."""
    return int.from_bytes(struct.pack("<2f", *scales), "little")


@dataclass(frozen=True)
class Fused:
    activation: str
    bias: Type
    full_bias: bool

    def __call__(self, stripe: Stripe) -> Callable[[Value, Value], Value]:
        frame, formula = stripe.box.frame, FORMULAS[self.activation]
        per_channel = None if self.full_bias else stripe.per_channel("bias", self.bias)

        def finish(place: Value, totals: Value) -> Value:
            bias = per_channel
            if bias is None:
                bias = stripe.per_pixel(frame.pointer("bias", self.bias), place)
            sums = totals + bias.to(totals.type)
            if stripe.type == I8:
                scale, out_scale = ((frame["operand"] >> n).to(I32).view(F32) for n in (0, 32))
                return round_to_codes(evaluate(formula, sums.to(F32) * scale) / out_scale, QINT8)
            if stripe.type == I16:  # sums wrap before the activation sees them
                sums = sums.to(I16).to(F32)
            return evaluate(formula, sums).to(stripe.type)

        return finish
