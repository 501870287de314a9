"""What every way of multiplying has in common.

32 bits of one row's activations are broadcast against a vector with 32 bits of weights for each
output, and a primitive adds the result to a register of sums.
"""

from abc import ABC, abstractmethod

from bitlathe.formats.panels import QUAD
from bitlathe.formats.routes import Route
from bitlathe.formats.weights import WeightFormat
from bitlathe.jit.types import F32, Type
from bitlathe.jit.values import Value
from bitlathe.kernels.cpu.decode import Block


class Product(ABC):
    name: str
    primitive: str
    activation: Type
    weight: Type
    sum: Type

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)

    def __hash__(self) -> int:
        return hash(type(self))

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
    def operand(self, block: Block, column: int) -> Value:
        """The weights for the instruction that starts at this column of the block."""

    def takes_stored_codes(self, weights: WeightFormat) -> bool:
        """Whether a line of a panel is an operand just as it lies."""
        return False

    def bias_code(self, weights: WeightFormat) -> int:
        """By how much every operand exceeds the weight's integer value."""
        return 0

    def total(self, sums: Value) -> Value:
        return sums.to(F32)


class IntegerProduct(Product):
    """Multiplies by the integers of the format's integer range."""

    def objection(self, weights: WeightFormat, route: Route) -> str | None:
        if route.limit is None:
            return f"route {route.name} leaves activations in float"
        if route.limit >= 1 << (self.activation.bits - 1):
            return f"route {route.name} has activations wider than {self.activation.bits} bits"
        if weights.range_for(route) is None:
            return f"these weights are no integers small enough for route {route.name}"
        if (weights.group or QUAD) % QUAD:
            return f"groups of {weights.group} split the quads that integer products take"
        return None
