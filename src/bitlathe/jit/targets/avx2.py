"""x86-64 with AVX2, FMA and F16C: Haswell, Zen and later."""

from bitlathe.jit.targets.common import NATIVE_F16, byte_shuffle
from bitlathe.jit.targets.sse42 import SSE42, multiply_then_add
from bitlathe.jit.targets.target import Tile

AVX2 = SSE42.extended(
    "avx2",
    {"avx", "avx2", "fma", "f16c"},
    {
        "dot2_words": multiply_then_add("avx2.pmadd.wd"),
        "dot2_bytes": multiply_then_add("avx2.pmadd.ub.sw"),
        "look_up_bytes": byte_shuffle("llvm.x86.avx2.pshuf.b", 32),
        **NATIVE_F16,
    },
    vector_bits=256,
    # Integer products need registers for their products too: six rows would spill.
    tiles={"dot2_bytes": Tile(4, 16), "dot2_words": Tile(4, 16), "multiply_add": Tile(6, 16)},
)
