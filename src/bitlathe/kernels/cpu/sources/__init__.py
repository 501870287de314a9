"""Where a matmul's weights come from. A source reads its own layout, and hands the driver operands.

packed    a quantized matrix in panels, as `formats/panels.py` draws it
"""

from bitlathe.kernels.cpu.sources.packed import PACKED, PackedStripe
from bitlathe.kernels.cpu.sources.source import Source, WeightStripe

__all__ = ["PACKED", "PackedStripe", "Source", "WeightStripe"]
