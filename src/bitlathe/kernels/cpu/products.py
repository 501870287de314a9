"""The ways to multiply activations by weights.

Every product works alike: 32 bits of one row's activations are broadcast against a vector with
32 bits of weights for each output, and a primitive adds the result to a register of sums.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from bitlathe.formats.panels import BLOCK, QUAD
from bitlathe.formats.routes import Route
from bitlathe.formats.weights import WeightFormat
from bitlathe.jit.targets import Target
from bitlathe.jit.types import F32, I8, I16, I32, U8, Type
from bitlathe.jit.values import Value
from bitlathe.kernels.cpu.decode import Scaling, as_floats, as_words, column_of

LONGEST_SEGMENT = 512  # sums of this many activation codes are still exact in F32


class Product(ABC):
    name: str
    primitive: str
    activation: Type
    weight: Type
    sum: Type
    biased = False  # whether the weights' zero code is still in the sums

    @property
    def depth(self) -> int:
        """Columns that one instruction consumes."""
        return 32 // self.activation.bits

    @abstractmethod
    def objection(self, weights: WeightFormat, route: Route) -> str | None: ...

    @abstractmethod
    def capacity(self, weights: WeightFormat, route: Route) -> int:
        """Columns that may be summed before the sums have to move on to floats."""

    @abstractmethod
    def operand(
        self, codes: Value, step: int, scaling: Callable[[], Scaling], weights: WeightFormat
    ) -> Value:
        """The weights for the instruction that starts `step` columns into the quad `codes`."""

    def total(self, sums: Value) -> Value:
        return sums.to(F32)


class _IntegerProduct(Product):
    def objection(self, weights: WeightFormat, route: Route) -> str | None:
        if route.limit is None:
            return f"route {route.name} leaves activations in float"
        if route.limit >= 1 << (self.activation.bits - 1):
            return f"route {route.name} has activations wider than {self.activation.bits} bits"
        if (weights.group or QUAD) % QUAD:
            return f"groups of {weights.group} split the quads that integer products take"
        return None


class Words(_IntegerProduct):
    """Both sides widened to 16 bits: exact for every code."""

    name, primitive = "words", "dot2_words"
    activation, weight, sum = I16, I16, I32

    def capacity(self, weights: WeightFormat, route: Route) -> int:
        # 512 products of -128 and 32767 come to 65536 short of -2**31.
        return (2**31 - 1) // (weights.largest_magnitude * (route.limit or 1))

    def operand(
        self, codes: Value, step: int, scaling: Callable[[], Scaling], weights: WeightFormat
    ) -> Value:
        return as_words(codes, step // 2, weights)


class NarrowBytes(_IntegerProduct):
    """Bytes summed in 16 bits: twice the rate of words, for codes too small to saturate."""

    name, primitive = "narrow_bytes", "dot2_bytes"
    activation, weight, sum = I8, U8, I16
    biased = True

    def objection(self, weights: WeightFormat, route: Route) -> str | None:
        if reason := super().objection(weights, route):
            return reason
        if self.capacity(weights, route) < BLOCK // 2:
            return f"codes up to {weights.number.top_code} would soon overflow 16-bit sums"
        return None

    def capacity(self, weights: WeightFormat, route: Route) -> int:
        # Each 16-bit lane takes half of the columns. At 4 bits: 16 * 15 * 127 = 30480 fits.
        return 2 * (32767 // (weights.number.top_code * (route.limit or 1)))

    def operand(
        self, codes: Value, step: int, scaling: Callable[[], Scaling], weights: WeightFormat
    ) -> Value:
        return codes

    def total(self, sums: Value) -> Value:
        v = sums.builder
        zeros, ones = v.constant(0, I32, sums.lanes // 2), v.constant(1, I16, sums.lanes)
        return v.primitive("dot2_words", zeros, sums, ones).to(F32)


class Floats(Product):
    """Weights decoded to F32, scales and all. Serves every format and route."""

    name, primitive = "floats", "multiply_add"
    activation, weight, sum = F32, F32, F32

    def objection(self, weights: WeightFormat, route: Route) -> str | None:
        return None

    def capacity(self, weights: WeightFormat, route: Route) -> int:
        return 256  # short sums lose less to rounding

    def operand(
        self, codes: Value, step: int, scaling: Callable[[], Scaling], weights: WeightFormat
    ) -> Value:
        return as_floats(column_of(codes, step), scaling(), weights)


WORDS, NARROW_BYTES, FLOATS = Words(), NarrowBytes(), Floats()
PRODUCTS = (NARROW_BYTES, WORDS, FLOATS)  # fastest first


def products_of(target: Target) -> list[Product]:
    return [product for product in PRODUCTS if product.primitive in target.tiles]


@dataclass(frozen=True)
class Arithmetic:
    """What a matmul computes for one output, whatever its tiles and threads.

    The columns are cut into *segments*, within which no scale changes and no sum overflows. Each
    segment's sum is scaled and added to a float total, in order.
    """

    weights: WeightFormat
    route: Route
    product: Product

    @property
    def is_integer(self) -> bool:
        return not self.product.sum.is_float

    @cached_property
    def segment(self) -> int:
        """A power of two."""
        capacity = self.product.capacity(self.weights, self.route)
        longest = min(LONGEST_SEGMENT, 1 << capacity.bit_length() - 1)
        group = self.weights.group if self.is_integer else None
        return math.gcd(longest, group or 0, self.route.group or 0)

    @property
    def span(self) -> int:
        """The shortest run of whole segments and whole blocks."""
        return max(self.segment, BLOCK)

    @property
    def bias_code(self) -> int:
        """What the product adds to every weight."""
        return self.weights.zero_code if self.product.biased else 0

    @property
    def needs_activation_sums(self) -> bool:
        return self.is_integer and (self.weights.offset or self.bias_code != 0)
