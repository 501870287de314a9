"""Every primitive, defined in generic IR, and the target that uses nothing else.

These definitions are the contract: a target's own version must give the same bits.
"""

import llvmlite.binding as llvm

from bitlathe.jit.builder import Builder
from bitlathe.jit.targets.target import Primitive, Target, Tile
from bitlathe.jit.types import BF16, F16, F32, I8, I16, I32, U8, U16, U32, Type
from bitlathe.jit.values import Value


def _adjacent_products(a: Value, b: Value, wide: Type) -> Value:
    products = a.to(wide) * b.to(wide)
    even, odd = (products.shuffle(range(first, a.lanes, 2)) for first in (0, 1))
    return even + odd


def dot2_int16(v: Builder, sums: Value, a: Value, b: Value) -> Value:
    """Add to each I32 lane the products of its two I16 lanes of `a` and `b`."""
    return sums + _adjacent_products(a, b, I32)


def dot2_bytes(v: Builder, sums: Value, unsigned: Value, signed: Value) -> Value:
    """Add to each I16 lane the products of its two U8 and I8 lanes.

    The caller must prove that the U8 are under 128, so that a pair of products fits I16 too:
    past that, targets differ.
    """
    return sums + _adjacent_products(unsigned, signed, I16)


def dot4(v: Builder, sums: Value, a: Value, b: Value) -> Value:
    """Add to each I32 lane the products of its four bytes: U8 or I8 in `a`, and I8 in `b`."""
    for byte in range(4):
        sums += _byte_of_each_lane(a, byte) * _byte_of_each_lane(b, byte)
    return sums


def _byte_of_each_lane(quads: Value, byte: int) -> Value:
    return (quads.view(I32 if quads.type.is_signed else U32) << 24 - 8 * byte >> 24).view(I32)


def dot8_bounded(v: Builder, sums: Value, u0: Value, u1: Value, s0: Value, s1: Value) -> Value:
    """`dot4` of U8 and I8, twice.

    The caller must prove that any sum of the four products that share a 16-bit lane fits I16.
    """
    return dot4(v, dot4(v, sums, u0, s0), u1, s1)


def dot8_square(v: Builder, sums: Value, unsigned: Value, signed: Value) -> Value:
    """Add to lane `2 * i + j` of four the product of half `i` of 16 U8 and half `j` of 16 I8."""
    for quad in (0, 1):
        left = unsigned.view(U32).shuffle([quad, quad, quad + 2, quad + 2]).view(unsigned.type)
        right = signed.view(U32).shuffle([quad, quad + 2, quad, quad + 2]).view(signed.type)
        sums = dot4(v, sums, left, right)
    return sums


def dot2_bf16(v: Builder, sums: Value, a: Value, b: Value) -> Value:
    """Add to each F32 lane the products of its two BF16 lanes of `a` and `b`.

    The products are exact. Targets differ in how they round the sum, and may flush subnormals.
    """
    for first in (1, 0):
        left, right = (x.shuffle(range(first, a.lanes, 2)).to(F32) for x in (a, b))
        sums = v.multiply_add(left, right, sums)
    return sums


def look_up_bytes(v: Builder, table: Value, indices: Value) -> Value:
    """From a table of 16 U8, the entry for each of any multiple of 16 U8 indices under 16."""
    entries, found = v.stack(U8, 16), v.variable(v.constant(0, U8, indices.lanes))
    entries.store(table)
    with v.loop(16) as index:
        found.value = v.select(indices.equals(index.to(U8)), (entries + index).load(), found.value)
    return found.value


def saturate_to_i8(v: Builder, values: Value) -> Value:
    """Any number of I32 lanes, each clamped to I8."""
    return v.minimum(v.maximum(values, -128), 127).to(I8)


def saturate_to_u8(v: Builder, values: Value) -> Value:
    return v.minimum(v.maximum(values, 0), 255).to(U8)


def multiply_add(v: Builder, sums: Value, a: Value, b: Value) -> Value:
    return v.multiply_add(a, b, sums)


def pin(v: Builder, value: Value) -> Value:
    """`value` itself, but computed here: the compiler may not reorder pinned values.

    That stops it from turning a chain of sums into a tree, for which a full tile has no registers.
    """
    return value


def bf16_to_f32(v: Builder, half: Value) -> Value:
    return (half.view(U16).to(U32) << 16).view(F32)


def f32_to_bf16(v: Builder, value: Value) -> Value:
    bits = value.view(U32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return v.select(value.differs(value), 0x7FC0, rounded).to(U16).view(BF16)


def f16_to_f32(v: Builder, half: Value) -> Value:
    bits = half.view(U16).to(I32)
    magnitude = bits & 0x7FFF
    moved = magnitude << 13
    normal = moved + v.select(magnitude >= 0x7C00, v.constant(224 << 23, I32), 112 << 23)
    subnormal = (magnitude.to(F32) * 2.0**-24).view(I32)
    return (v.select(magnitude < 0x400, subnormal, normal) | (bits & 0x8000) << 16).view(F32)


def f32_to_f16(v: Builder, value: Value) -> Value:
    magnitude = abs(value)
    bits = magnitude.view(I32)
    normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13
    # Floats just above 0.5 are 2**-24 apart, as f16 subnormals are, so the addition rounds.
    subnormal = (magnitude + 0.5).view(I32) - 0x3F000000
    finite = v.select(magnitude < 2.0**-14, subnormal, v.minimum(normal, 0x7C00))
    half = v.select(value.differs(value), 0x7E00, finite)
    return (half | value.view(I32) >> 16 & 0x8000).to(U16).view(F16)


PRIMITIVES: dict[str, Primitive] = {
    "dot2_int16": dot2_int16,
    "dot2_bytes": dot2_bytes,
    "dot4_unsigned": dot4,
    "dot4_signed": dot4,
    "dot4_paired": dot4,  # as unsigned, if each aligned pair of the I8 sums to within +-128
    "dot8_bounded": dot8_bounded,
    "dot8_square": dot8_square,
    "dot2_bf16": dot2_bf16,
    "multiply_add": multiply_add,
    "look_up_bytes": look_up_bytes,
    "saturate_to_i8": saturate_to_i8,
    "saturate_to_u8": saturate_to_u8,
    "pin": pin,
    "bf16_to_f32": bf16_to_f32,
    "f32_to_bf16": f32_to_bf16,
    "f16_to_f32": f16_to_f32,
    "f32_to_f16": f32_to_f16,
}

HOST_ARCHITECTURE = llvm.get_process_triple().split("-")[0].replace("arm64", "aarch64")

PORTABLE = Target(
    name="portable",
    architecture=HOST_ARCHITECTURE,
    features=frozenset(),
    vector_bits=128,
    tiles={"dot2_int16": Tile(2, 16), "multiply_add": Tile(2, 16)},
    primitives=PRIMITIVES,
)
