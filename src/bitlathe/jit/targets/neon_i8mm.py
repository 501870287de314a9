"""NEON with 2x8x2 byte matrix products: Graviton 3, Apple M2 and later."""

from bitlathe.jit.targets.neon_dot import NEON_DOT, byte_instruction
from bitlathe.jit.targets.target import Tile

NEON_I8MM = NEON_DOT.extended(
    "neon_i8mm",
    {"i8mm"},
    {"dot4_unsigned": byte_instruction("usdot"), "dot8_square": byte_instruction("usmmla")},
    tiles={
        **dict.fromkeys(("dot8_square", "dot4_unsigned", "dot2_int16"), Tile(4, 16)),
        "multiply_add": Tile(6, 16),
    },
)
