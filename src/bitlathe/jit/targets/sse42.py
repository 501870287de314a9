"""x86-64 with SSE4.2: Nehalem and later, and most virtual machines' least common processor."""

from bitlathe.jit.builder import Builder
from bitlathe.jit.targets.common import byte_shuffle, pinned_in
from bitlathe.jit.targets.portable import PORTABLE
from bitlathe.jit.targets.target import Primitive, Tile
from bitlathe.jit.types import I16
from bitlathe.jit.values import Value


def multiply_then_add(intrinsic: str) -> Primitive:
    """A dot product from an x86 instruction that multiplies pairs but does not accumulate."""

    def dot(v: Builder, sums: Value, a: Value, b: Value) -> Value:
        products = v.call(f"llvm.x86.{intrinsic}", sums.type, sums.lanes, a, b)
        # Pinned, a row's multiplies come before its adds, which then take fewer of the
        # multipliers' slots: 4% on Zen 3.
        return sums + v.primitive("pin", products)

    return dot


def dot4_paired(v: Builder, sums: Value, unsigned: Value, signed: Value) -> Value:
    """A pair's products come to at most 255 * 128, so `pmaddubsw` does not saturate."""
    zeros, ones = (v.constant(number, I16, 2 * sums.lanes) for number in (0, 1))
    return v.primitive("dot2_int16", sums, v.primitive("dot2_bytes", zeros, unsigned, signed), ones)


def dot8_bounded(v: Builder, sums: Value, u0: Value, u1: Value, s0: Value, s1: Value) -> Value:
    words, ones = (v.constant(number, I16, 2 * sums.lanes) for number in (0, 1))
    for pair in ((u0, s0), (u1, s1)):
        words = v.primitive("dot2_bytes", words, *pair)
    return v.primitive("dot2_int16", sums, words, ones)


# What x86 multiplies integers by, until it has VNNI.
INTEGER_DOTS = ("dot2_bytes", "dot4_paired", "dot8_bounded", "dot2_int16")

SSE42 = PORTABLE.extended(
    "sse42",
    {"sse3", "ssse3", "sse4.1", "sse4.2"},
    {
        "dot2_int16": multiply_then_add("sse2.pmadd.wd"),
        "dot2_bytes": multiply_then_add("ssse3.pmadd.ub.sw.128"),
        "dot4_paired": dot4_paired,
        "dot8_bounded": dot8_bounded,
        "look_up_bytes": byte_shuffle("llvm.x86.ssse3.pshuf.b.128", 16),
        "pin": pinned_in("x"),
    },
    architecture="x86_64",
    tiles=dict.fromkeys((*INTEGER_DOTS, "multiply_add"), Tile(2, 16)),
)
