"""x86-64 with AVX2, FMA and F16C: Haswell, Zen and later."""

from bitlathe.jit.builder import Builder
from bitlathe.jit.targets.common import NATIVE_F16, byte_shuffle
from bitlathe.jit.targets.portable import saturate_to_i8, saturate_to_u8
from bitlathe.jit.targets.sse42 import INTEGER_DOTS, SSE42, multiply_then_add
from bitlathe.jit.targets.target import Primitive, Tile
from bitlathe.jit.types import I8, I16, I32, U8, Type
from bitlathe.jit.values import Value


def _saturating(pack: str, type: Type, otherwise: Primitive) -> Primitive:
    """Packs work within 128-bit halves. LLVM mends the order after each; once is enough."""

    def saturate(v: Builder, values: Value) -> Value:
        if values.lanes != 32 or v.lanes(I32) != 8:
            return otherwise(v, values)
        a, b, c, d = values.split(8)
        words = [v.call("llvm.x86.avx2.packssdw", I16, 16, *pair) for pair in ((a, b), (c, d))]
        packed = v.call(f"llvm.x86.avx2.{pack}", type, 32, *words)
        return packed.view(I32).shuffle([0, 4, 1, 5, 2, 6, 3, 7]).view(type)

    return saturate


AVX2 = SSE42.extended(
    "avx2",
    {"avx", "avx2", "fma", "f16c"},
    {
        "dot2_int16": multiply_then_add("avx2.pmadd.wd"),
        "dot2_bytes": multiply_then_add("avx2.pmadd.ub.sw"),
        "look_up_bytes": byte_shuffle("llvm.x86.avx2.pshuf.b", 32),
        "saturate_to_i8": _saturating("packsswb", I8, saturate_to_i8),
        "saturate_to_u8": _saturating("packuswb", U8, saturate_to_u8),
        **NATIVE_F16,
    },
    vector_bits=256,
    # Integer products need registers for their products too: six rows would spill.
    tiles={
        **dict.fromkeys(INTEGER_DOTS, Tile(4, 16)),
        "dot2_int16": Tile(5, 16),
        "dot8_bounded": Tile(3, 16),  # it holds twice the weights
        "multiply_add": Tile(6, 16),
    },
)
