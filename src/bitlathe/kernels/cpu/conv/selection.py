"""Some blocks of a packed matrix's columns, which a matmul takes for a narrower matrix."""

from dataclasses import dataclass

from bitlathe.formats.panels import BLOCK
from bitlathe.jit.builder import Builder
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.decode import PackedMatrix, Scaling, Strip


@dataclass(frozen=True, kw_only=True)
class SomeBlocks(PackedMatrix):
    whole: PackedMatrix
    starts: Pointer  # I64: where each block starts in `whole`, and a spare entry to prefetch by

    @classmethod
    def of(cls, whole: PackedMatrix, columns: Value, starts: Pointer) -> "SomeBlocks":
        return cls(whole.format, whole.start, whole.rows, columns, whole=whole, starts=starts)

    def extra(self, name: str) -> Pointer:
        return self.whole.extra(name)

    def strips(self, v: Builder, first_panel: Value, rows: int) -> list[Strip]:
        strips = self.whole.strips(v, first_panel, rows)
        return [_Selected(**vars(strip), starts=self.starts) for strip in strips]


@dataclass(frozen=True, kw_only=True)
class _Selected(Strip):
    starts: Pointer

    def block(self, column: Value) -> Pointer:
        return super().block(self._in_whole(column))

    def scaling(self, column: Value) -> Scaling:
        return super().scaling(self._in_whole(column))

    def own_levels(self, column: Value, codes: Value) -> Value:
        return super().own_levels(self._in_whole(column), codes)

    def _in_whole(self, column: Value) -> Value:
        return (self.starts + column // BLOCK).load() + column % BLOCK
