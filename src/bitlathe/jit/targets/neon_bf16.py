"""NEON with bfloat16 dot products: Graviton 3, Apple M2 and later."""

from bitlathe.jit.targets.common import bf16_dot
from bitlathe.jit.targets.neon_i8mm import NEON_I8MM
from bitlathe.jit.targets.target import Tile

NEON_BF16 = NEON_I8MM.extended(
    "neon_bf16",
    {"bf16"},
    {"dot2_bf16": bf16_dot("llvm.aarch64.neon.bfdot.v4f32.v8bf16")},
    tiles={**NEON_I8MM.tiles, "dot2_bf16": Tile(6, 16)},
)
