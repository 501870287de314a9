"""AVX-512 with bfloat16 dot products: Cooper Lake, Zen 4 and later."""

from bitlathe.jit.targets.avx512_vnni import AVX512_VNNI
from bitlathe.jit.targets.common import bf16_dot
from bitlathe.jit.targets.target import Tile

AVX512_BF16 = AVX512_VNNI.extended(
    "avx512_bf16",
    {"avx512bf16"},
    {"dot2_bf16": bf16_dot("llvm.x86.avx512bf16.dpbf16ps.512")},
    tiles={**AVX512_VNNI.tiles, "dot2_bf16": Tile(8, 32)},
)
