"""The ways to multiply activations by weights. A target lists a tile for those it is fast at."""

from bitlathe.jit.targets import Target
from bitlathe.kernels.cpu.products.arithmetic import Arithmetic
from bitlathe.kernels.cpu.products.bfloat16 import Bfloat16Pairs
from bitlathe.kernels.cpu.products.bytes import (
    BoundedBytes,
    NarrowBytes,
    SignedBytes,
    UnsignedBytes,
    UnsignedInputs,
)
from bitlathe.kernels.cpu.products.product import Product
from bitlathe.kernels.cpu.products.wide import Floats, Int16Pairs

__all__ = [
    "BOUNDED_BYTES",
    "FLOATS",
    "INT16_PAIRS",
    "NARROW_BYTES",
    "UNSIGNED_INPUTS",
    "Arithmetic",
    "Product",
    "products_of",
]

INT16_PAIRS, NARROW_BYTES, FLOATS = Int16Pairs(), NarrowBytes(), Floats()
# Only a kernel that takes out a zero point can use these two.
BOUNDED_BYTES, UNSIGNED_INPUTS = BoundedBytes(), UnsignedInputs()
_FASTEST_FIRST = (
    UnsignedBytes(),
    SignedBytes(),
    NARROW_BYTES,
    INT16_PAIRS,
    Bfloat16Pairs(),
    FLOATS,
)


def products_of(target: Target) -> list[Product]:
    return [product for product in _FASTEST_FIRST if product.primitive in target.tiles]
