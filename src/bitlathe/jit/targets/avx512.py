"""AVX-512 without VNNI: Skylake servers."""

from bitlathe.jit.targets.avx2 import AVX2
from bitlathe.jit.targets.common import byte_shuffle, pinned_in
from bitlathe.jit.targets.sse42 import INTEGER_DOTS, multiply_then_add
from bitlathe.jit.targets.target import Tile

AVX512 = AVX2.extended(
    "avx512",
    {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
    {
        "dot2_int16": multiply_then_add("avx512.pmaddw.d.512"),
        "dot2_bytes": multiply_then_add("avx512.pmaddubs.w.512"),
        "look_up_bytes": byte_shuffle("llvm.x86.avx512.pshuf.b.512", 64),
        "pin": pinned_in("v"),
    },
    vector_bits=512,
    has_masks=True,
    # Taller tiles would run out of general registers for their rows' addresses.
    tiles=dict.fromkeys((*INTEGER_DOTS, "multiply_add"), Tile(8, 32)),
)
