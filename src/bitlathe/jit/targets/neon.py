"""Any 64-bit Arm processor."""

from bitlathe.jit.builder import Builder
from bitlathe.jit.targets.common import NATIVE_F16, byte_shuffle, pinned_in
from bitlathe.jit.targets.portable import PORTABLE
from bitlathe.jit.targets.target import Tile
from bitlathe.jit.types import I8, U8
from bitlathe.jit.values import Value


def dot2(v: Builder, sums: Value, a: Value, b: Value) -> Value:
    """Two widening multiply-adds. A tile unzips each operand once, for all that use it."""
    signed = a.view(I8) if a.type == U8 else a  # the contract keeps bytes under 128
    multiply = f"llvm.aarch64.neon.smull.{sums.type.mangled(sums.lanes)}"
    for first in (0, 1):
        halves = (operand.shuffle(range(first, operand.lanes, 2)) for operand in (signed, b))
        sums = v.primitive("pin", sums + v.call(multiply, sums.type, sums.lanes, *halves))
    return sums


NEON = PORTABLE.extended(
    "neon",
    {"neon"},
    {
        "dot2_int16": dot2,
        "dot2_bytes": dot2,
        "look_up_bytes": byte_shuffle("llvm.aarch64.neon.tbl1.v16i8", 16),
        "pin": pinned_in("w"),
        **NATIVE_F16,
    },
    architecture="aarch64",
    tiles={"dot2_bytes": Tile(4, 16), "dot2_int16": Tile(4, 16), "multiply_add": Tile(6, 16)},
)
