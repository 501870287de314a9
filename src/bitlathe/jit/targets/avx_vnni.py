"""AVX2 with accumulating dot products: Alder Lake, Zen 5 and later."""

from bitlathe.jit.builder import Builder
from bitlathe.jit.targets.avx2 import AVX2
from bitlathe.jit.targets.target import Primitive, Tile
from bitlathe.jit.types import I32
from bitlathe.jit.values import Value


def vnni(instruction: str) -> Primitive:
    def dot(v: Builder, sums: Value, a: Value, b: Value) -> Value:
        # LLVM 22 types these operands by element, but still upgrades the older spelling.
        intrinsic = f"llvm.x86.avx512.{instruction}.{sums.lanes * I32.bits}"
        return v.call(intrinsic, I32, sums.lanes, sums, a.view(I32), b.view(I32))

    return dot


VNNI = {"dot4_unsigned": vnni("vpdpbusd"), "dot2_int16": vnni("vpdpwssd")}
VNNI_TUNING = ("fast-dpwssd",)  # or LLVM splits that instruction in two, and the tile spills

AVX_VNNI = AVX2.extended(
    "avx_vnni",
    {"avxvnni"},
    VNNI,
    tuning=VNNI_TUNING,
    # Two units with a latency of five need ten sums in flight.
    tiles={"dot4_unsigned": Tile(5, 16), "dot2_int16": Tile(6, 16), "multiply_add": Tile(6, 16)},
)
