"""The element types of generated code."""

from dataclasses import dataclass
from typing import Literal

import torch


@dataclass(frozen=True)
class Type:
    name: str
    ir: str
    bits: int
    # A "half" is only stored, as its bits: convert it to F32 to compute.
    kind: Literal["bool", "signed", "unsigned", "float", "half"]

    @property
    def size(self) -> int:
        return self.bits // 8

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_signed(self) -> bool:
        return self.kind == "signed"

    def spelled(self, lanes: int) -> str:
        return self.ir if lanes == 1 else f"<{lanes} x {self.ir}>"

    def mangled(self, lanes: int) -> str:
        """As LLVM writes it in the name of an overloaded intrinsic."""
        element = f"{'f' if self.is_float else 'i'}{self.bits}"
        return element if lanes == 1 else f"v{lanes}{element}"

    def __repr__(self) -> str:
        return self.name


BOOL = Type("bool", "i1", 1, "bool")
I8, I16, I32, I64 = (Type(f"i{bits}", f"i{bits}", bits, "signed") for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Type(f"u{bits}", f"i{bits}", bits, "unsigned") for bits in (8, 16, 32, 64))
F32 = Type("f32", "float", 32, "float")
F64 = Type("f64", "double", 64, "float")
F16 = Type("f16", "i16", 16, "half")
BF16 = Type("bf16", "i16", 16, "half")

TYPE_OF = {
    torch.int8: I8,
    torch.int16: I16,
    torch.int32: I32,
    torch.int64: I64,
    torch.uint8: U8,
    torch.float16: F16,
    torch.bfloat16: BF16,
    torch.float32: F32,
    torch.float64: F64,
}
