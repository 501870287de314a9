"""NEON with byte dot products: Cortex-A55 and A75, Graviton 2, Apple M1 and later."""

from bitlathe.jit.builder import Builder
from bitlathe.jit.targets.neon import NEON
from bitlathe.jit.targets.target import Primitive, Tile
from bitlathe.jit.types import I32
from bitlathe.jit.values import Value


def byte_instruction(name: str) -> Primitive:
    def accumulate(v: Builder, sums: Value, a: Value, b: Value) -> Value:
        return v.call(f"llvm.aarch64.neon.{name}.v4i32.v16i8", I32, 4, sums, a, b)

    return accumulate


NEON_DOT = NEON.extended(
    "neon_dot",
    {"dotprod"},
    {"dot4_signed": byte_instruction("sdot")},
    tiles={"dot4_signed": Tile(4, 16), "dot2_int16": Tile(4, 16), "multiply_add": Tile(6, 16)},
)
