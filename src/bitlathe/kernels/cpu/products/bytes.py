"""Products that take a quad of weights as bytes, against 8-bit activations."""

from bitlathe.formats.panels import BLOCK
from bitlathe.formats.routes import Route
from bitlathe.formats.weights import WeightFormat
from bitlathe.jit.types import F32, I8, I16, I32, U8
from bitlathe.jit.values import Value
from bitlathe.kernels.cpu.decode import Block
from bitlathe.kernels.cpu.levels import has_byte_levels
from bitlathe.kernels.cpu.products.product import IntegerProduct


class UnsignedBytes(IntegerProduct):
    """A 4-way dot product into 32 bits, with the weights as its unsigned side."""

    name, primitive = "unsigned_bytes", "dot4_unsigned"
    activation, weight, sum = I8, U8, I32

    def objection(self, weights: WeightFormat, route: Route) -> str | None:
        if reason := super().objection(weights, route):
            return reason
        return None if has_byte_levels(weights) else "the weights' levels do not decode to bytes"

    def capacity(self, weights: WeightFormat, route: Route) -> int:
        return 2**24 // (255 * 128)  # the bias code is taken out in F32, which must stay exact

    def bias_code(self, weights: WeightFormat) -> int:
        return weights.zero_code

    def operand(self, block: Block, column: int) -> Value:
        return block.quad(column).bytes()

    def takes_stored_codes(self, weights: WeightFormat) -> bool:
        return self.weight == U8 and weights.has_integer_codes and weights.number.bits == 8


class SignedBytes(UnsignedBytes):
    """The same where both sides must be signed: codes that need the top bit move down by 128."""

    name, primitive = "signed_bytes", "dot4_signed"
    weight = I8

    def bias_code(self, weights: WeightFormat) -> int:
        return weights.zero_code - self._shift(weights)

    def operand(self, block: Block, column: int) -> Value:
        return (block.quad(column).bytes() - self._shift(block.format)).view(I8)

    def _shift(self, weights: WeightFormat) -> int:
        return _top(weights) & 128


class UnsignedInputs(SignedBytes):
    """The 4-way dot product with the activations as its unsigned side."""

    name, primitive = "unsigned_inputs", "dot4_unsigned"
    activation = U8


class BoundedBytes(SignedBytes):
    """Unsigned activations, against weights that keep sums of four products within 16 bits."""

    name, primitive = "bounded_bytes", "dot8_bounded"
    activation = U8

    def objection(self, weights: WeightFormat, route: Route) -> str | None:
        unbounded = None if weights.bounded else "these weights could overflow 16-bit sums"
        return super().objection(weights, route) or unbounded


class NarrowBytes(UnsignedBytes):
    """Bytes summed in 16 bits: twice the rate of words, for codes too small to saturate."""

    name, primitive = "narrow_bytes", "dot2_bytes"
    sum = I16

    def objection(self, weights: WeightFormat, route: Route) -> str | None:
        if reason := super().objection(weights, route):
            return reason
        if self.capacity(weights, route) < BLOCK // 2:
            return f"codes up to {_top(weights)} would soon overflow 16-bit sums"
        return None

    def capacity(self, weights: WeightFormat, route: Route) -> int:
        # Each 16-bit lane takes half of the columns. At 4 bits: 16 * 15 * 127 = 30480 fits.
        return 2 * (32767 // (_top(weights) * (route.limit or 1)))

    def total(self, sums: Value) -> Value:
        v = sums.builder
        zeros, ones = v.constant(0, I32, sums.lanes // 2), v.constant(1, I16, sums.lanes)
        return v.primitive("dot2_int16", zeros, sums, ones).to(F32)


def _top(weights: WeightFormat) -> int:
    """The largest byte that the weights decode to."""
    assert weights.integer_range is not None
    return weights.integer_range.span
