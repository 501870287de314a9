"""AVX-512 with tile registers: Sapphire Rapids and later."""

import ctypes
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from bitlathe.jit.targets.avx512_bf16 import AVX512_BF16
from bitlathe.jit.targets.matrix_unit import MatrixUnit, Shape
from bitlathe.jit.types import U8
from bitlathe.jit.values import Index, Pointer, Value

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
_INSTRUCTIONS = {"dot4_unsigned": "tdpbsud", "dot2_bf16": "tdpbf16ps"}


class AmxUnit(MatrixUnit):
    @contextmanager
    def configured(self, shapes: Sequence[Shape]) -> Iterator[None]:
        config = [1] + [0] * 63  # palette 1; widths are 16-bit from byte 16, rows from byte 48
        for tile, (rows, width) in enumerate(shapes):
            config[16 + 2 * tile], config[48 + tile] = width, rows
        memory = self.v.stack(U8, len(config))
        memory.store(self.v.constant(config, U8))
        self._call("ldtilecfg", memory)
        yield
        self._call("tilerelease")

    def zero(self, tile: int) -> None:
        self._call("tilezero", tile)

    def load(self, tile: int, source: Pointer, stride: Index) -> None:
        self._call("tileloadd64", tile, source, self.v.index(stride))

    def store(self, tile: int, destination: Pointer, stride: Index) -> None:
        self._call("tilestored64", tile, destination, self.v.index(stride))

    def dot(self, primitive: str, sums: int, left: int, right: int) -> None:
        self._call(_INSTRUCTIONS[primitive], sums, left, right)

    def _call(self, name: str, *operands: int | Pointer | Value) -> None:
        typed = [f"i8 {each}" if isinstance(each, int) else str(each) for each in operands]
        types = ", ".join(operand.split()[0] for operand in typed)
        self.v.declare(f"declare void @llvm.x86.{name}({types})")
        self.v.write(f"call void @llvm.x86.{name}({', '.join(typed)})")


@cache
def _permit() -> str | None:
    """Linux kills a process that touches a tile without having asked."""
    if sys.platform != "linux":
        return "asking for the tile registers is implemented only for Linux"
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    if ctypes.CDLL(None, use_errno=True).syscall(*request):
        return f"Linux refused the tile registers: {os.strerror(ctypes.get_errno())}"
    return None


AMX = AVX512_BF16.extended(
    "amx", {"amx-tile", "amx-int8", "amx-bf16"}, matrix_unit=AmxUnit, opt_in=True, permit=_permit
)
