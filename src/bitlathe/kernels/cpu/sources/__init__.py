"""Where a matmul's weights come from. A source reads its own layout, and hands the driver operands.

packed      a quantized matrix in panels, as `formats/panels.py` draws it
strided     a plain matrix of floats or int8, transposed or not
transposed  the transpose of a packed one, for backward passes
"""

from bitlathe.kernels.cpu.sources.packed import PACKED, PackedStripe
from bitlathe.kernels.cpu.sources.source import Source, WeightStripe
from bitlathe.kernels.cpu.sources.strided import Strided, StridedStripe, plain_arithmetic

__all__ = [
    "PACKED",
    "PackedStripe",
    "Source",
    "Strided",
    "StridedStripe",
    "WeightStripe",
    "plain_arithmetic",
]
