"""x86-64 with AVX2, FMA and F16C: Haswell, Zen and later."""

from bitlathe.jit.builder import Builder
from bitlathe.jit.targets.portable import PRIMITIVES
from bitlathe.jit.targets.target import Target, Tile
from bitlathe.jit.types import F16, F32, I16, I32
from bitlathe.jit.values import Value

# Pinning the products puts a row's multiplies ahead of its adds, which then take fewer of the
# multipliers' slots: 4% on Zen 3.


def dot2_words(v: Builder, sums: Value, a: Value, b: Value) -> Value:
    return sums + pin(v, v.call("llvm.x86.avx2.pmadd.wd", I32, 8, a, b))


def dot2_bytes(v: Builder, sums: Value, unsigned: Value, signed: Value) -> Value:
    return sums + pin(v, v.call("llvm.x86.avx2.pmadd.ub.sw", I16, 16, unsigned, signed))


def pin(v: Builder, value: Value) -> Value:
    spelled = value.type.spelled(value.lanes)
    return v.emit(value.type, value.lanes, f'call {spelled} asm sideeffect "", "=x,0"({value})')


def f16_to_f32(v: Builder, half: Value) -> Value:
    halves = "half" if half.lanes == 1 else f"<{half.lanes} x half>"
    name = v.assign(f"bitcast {half} to {halves}")
    return v.emit(F32, half.lanes, f"fpext {halves} {name} to {F32.spelled(half.lanes)}")


def f32_to_f16(v: Builder, value: Value) -> Value:
    halves = "half" if value.lanes == 1 else f"<{value.lanes} x half>"
    name = v.assign(f"fptrunc {value} to {halves}")
    return v.emit(F16, value.lanes, f"bitcast {halves} {name} to {F16.spelled(value.lanes)}")


AVX2 = Target(
    name="avx2",
    architecture="x86_64",
    cpu="generic",
    features=frozenset({"sse3", "ssse3", "sse4.1", "sse4.2", "avx", "avx2", "fma", "f16c"}),
    vector_bits=256,
    registers=16,
    tiles={"dot2_words": Tile(4, 16), "dot2_bytes": Tile(4, 16), "multiply_add": Tile(6, 16)},
    primitives={
        **PRIMITIVES,
        "dot2_words": dot2_words,
        "dot2_bytes": dot2_bytes,
        "pin": pin,
        "f16_to_f32": f16_to_f32,
        "f32_to_f16": f32_to_f16,
    },
)
