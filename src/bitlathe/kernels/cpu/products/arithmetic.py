"""The order of a matmul's sums and roundings."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from bitlathe.formats.integer_range import IntegerRange
from bitlathe.formats.panels import BLOCK
from bitlathe.formats.routes import Route
from bitlathe.formats.weights import WeightFormat
from bitlathe.jit.targets import Target, Tile
from bitlathe.jit.types import BF16, TYPE_OF, Type
from bitlathe.kernels.cpu.products.product import Product

LONGEST_SEGMENT = 512  # sums of this many activation codes are still exact in F32


@dataclass(frozen=True)
class Arithmetic:
    """What a matmul computes for one output, whatever its tiles and threads.

    The columns are cut into *segments*, within which no scale changes and no sum overflows. Each
    segment's sum is scaled and added to a float total, in order.
    """

    weights: WeightFormat
    route: Route
    product: Product
    total_dtype: torch.dtype = torch.float32  # int32 adds the sums unscaled, and so exactly

    @property
    def total(self) -> Type:
        return TYPE_OF[self.total_dtype]

    def tile(self, target: Target) -> Tile:
        return target.tiles[self.product.primitive]

    @property
    def is_integer(self) -> bool:
        return not self.product.sum.is_float

    @property
    def integer_range(self) -> IntegerRange | None:
        """The integers to multiply by, if any. Floats follow them only where they are rounded."""
        integer_range = self.weights.range_for(self.route)
        return (
            integer_range
            if integer_range and (self.is_integer or not integer_range.exact)
            else None
        )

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
    def scales_last(self) -> bool:
        """Whether the weights' scale is the same for all segments, and so waits for their total."""
        if self.product.weight == BF16:
            return self.weights.has_bfloat16_codes
        return self.is_integer and self.weights.group is None and not self.weights.offset

    @property
    def scales_segments(self) -> bool:
        return self.is_integer and not self.scales_last

    @property
    def bias_code(self) -> int:
        return self.product.bias_code(self.weights)

    @property
    def needs_activation_sums(self) -> bool:
        return self.is_integer and (self.weights.offset or self.bias_code != 0)
