"""An expression as the epilogue of a convolution whose output is channels-last."""

from collections.abc import Callable
from dataclasses import dataclass

from bitlathe.jit.values import Value
from bitlathe.kernels.cpu.conv.output import Stripe
from bitlathe.kernels.cpu.fused.affine import Affine, Folding
from bitlathe.kernels.cpu.fused.evaluate import Row, stored_type
from bitlathe.kernels.expressions import Expression, Operand, Totals, load


@dataclass(frozen=True)
class ConvEpilogue:
    """The `operand` slot leads to a table of each operand's address."""

    value: Expression
    images: frozenset[Operand]  # those that lie as the output does; all pixels share the others

    def __call__(self, stripe: Stripe) -> Callable[[Value, Value], Value]:
        frame, operands = stripe.box.frame, self.value.operands_read
        v, table = frame.v, frame.table("operand")
        rows = {x: Row(x, (table + n).load(), v.index(1)) for n, x in enumerate(operands)}

        def read(row: Row) -> Value:
            return row.read(stripe.first, stripe.width, stripe.count)

        shared = {load(x): read(rows[x]) for x in operands if x not in self.images}

        def finished(place: Value, totals: Value) -> Value:
            for image in (x for x in operands if x in self.images):
                start = v.pointer(rows[image].address, stored_type(image.dtype))
                stripe.fetch_ahead(start + stripe.first + place)
            sums = Affine.of(totals)
            forms = {
                load(Totals()): sums if stripe.surplus is None else sums + Affine(-stripe.surplus)
            }
            pixel = Folding(v, dict(shared), forms, lambda x: read(rows[x].advanced(place)))
            return v.broadcast(pixel.value(self.value), stripe.width).to(stripe.type)

        return finished
