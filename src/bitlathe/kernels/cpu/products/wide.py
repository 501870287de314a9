"""Products that widen the codes first, so that they serve any of them."""

from bitlathe.formats.panels import QUAD
from bitlathe.formats.routes import Route
from bitlathe.formats.weights import WeightFormat
from bitlathe.jit.types import F32, I16, I32
from bitlathe.jit.values import Value
from bitlathe.kernels.cpu.decode import Block
from bitlathe.kernels.cpu.products.product import IntegerProduct, Product


class Int16Pairs(IntegerProduct):
    """Both sides widened to 16 bits: exact for every code."""

    name, primitive = "int16_pairs", "dot2_int16"
    activation, weight, sum = I16, I16, I32

    def capacity(self, weights: WeightFormat, route: Route) -> int:
        # 512 products of -128 and 32767 come to 65536 short of -2**31.
        assert weights.integer_range is not None
        return (2**31 - 1) // (weights.integer_range.magnitude * (route.limit or 1))

    def operand(self, block: Block, column: int) -> Value:
        return block.quad(column).words(column % QUAD // 2)


class Floats(Product):
    """Weights decoded to F32, scales and all. Serves every format and route."""

    name, primitive = "floats", "multiply_add"
    activation, weight, sum = F32, F32, F32

    def objection(self, weights: WeightFormat, route: Route) -> str | None:
        return None

    def capacity(self, weights: WeightFormat, route: Route) -> int:
        return 256  # short sums lose less to rounding

    def operand(self, block: Block, column: int) -> Value:
        return block.weights(column)
