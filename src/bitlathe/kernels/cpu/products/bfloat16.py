"""Pairs of bfloat16, summed in float32: twice the rate of floats where the processor has them."""

from bitlathe.formats.panels import QUAD
from bitlathe.formats.routes import Route
from bitlathe.formats.weights import WeightFormat
from bitlathe.jit.shuffles import interleaved
from bitlathe.jit.types import BF16, F32
from bitlathe.jit.values import Value
from bitlathe.kernels.cpu.decode import Block
from bitlathe.kernels.cpu.products.product import Product


class Bfloat16Pairs(Product):
    name, primitive = "bf16_pairs", "dot2_bf16"
    activation, weight, sum = BF16, BF16, F32

    def objection(self, weights: WeightFormat, route: Route) -> str | None:
        return None if route.in_bfloat16 else f"route {route.name} does not round to bfloat16"

    def capacity(self, weights: WeightFormat, route: Route) -> int:
        return 256  # as for floats

    def operand(self, block: Block, column: int) -> Value:
        if block.format.has_bfloat16_codes:
            return block.quad(column).pair(column % QUAD // 2).view(BF16)
        return interleaved([block.weights(column + side).to(BF16) for side in (0, 1)])
