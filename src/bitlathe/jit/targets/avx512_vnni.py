"""AVX-512 with accumulating dot products: Cascade Lake, Zen 4 and later."""

from bitlathe.jit.targets.avx512 import AVX512
from bitlathe.jit.targets.avx_vnni import VNNI, VNNI_TUNING
from bitlathe.jit.targets.target import Tile

AVX512_VNNI = AVX512.extended(
    "avx512_vnni",
    {"avx512vnni"},
    VNNI,
    tuning=VNNI_TUNING,
    tiles=dict.fromkeys(("dot4_unsigned", "dot2_int16", "multiply_add"), Tile(8, 32)),
)
