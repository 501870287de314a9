"""Where a tile finds its weights: decoded as it goes, or staged once for many tiles."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from bitlathe.formats.panels import BLOCK, LINE, PANEL
from bitlathe.jit.builder import Builder
from bitlathe.jit.types import BF16, F32, U8, U32
from bitlathe.jit.values import Index, Pointer, Value, Variable
from bitlathe.kernels.cpu.decode import Block, Scaling, Strip, scaling_in
from bitlathe.kernels.cpu.products import Arithmetic

NEAR = 1024  # bytes; a short distance to prefetch at
_STAGED_BYTES = 16 << 10  # half of a small first-level cache

# From a column within the block and a vector's number to that vector of weights.
BlockOperands = Callable[[Any, int], Value]


class Operands(Protocol):
    """Weights for a tile's outputs, `vectors` registers of `lanes` outputs wide."""

    @property
    def in_memory(self) -> bool:
        """Whether a column within a block may be a run-time value."""

    @property
    def vectors(self) -> int: ...

    @property
    def lanes(self) -> int: ...

    def block(self, column: Value) -> BlockOperands: ...

    def scaling(self, column: Value, vector: int) -> Scaling: ...


@dataclass(frozen=True)
class Decoded:
    """Straight from the panels."""

    arithmetic: Arithmetic
    strips: list[Strip]
    ahead: Value | int | None = NEAR  # it prefetches the lines this many bytes further on
    scaling_ahead: Value | None = None  # and the scaling, this many columns further on
    in_memory: ClassVar = False

    @property
    def vectors(self) -> int:
        return len(self.strips)

    @property
    def lanes(self) -> int:
        return self.strips[0].lanes

    def block(self, column: Value) -> BlockOperands:
        format, product = self.arithmetic.weights, self.arithmetic.product
        if self.ahead is not None:
            for strip in self.strips[:: PANEL // self.lanes]:
                for line in range(format.number.bits):
                    (strip.block(column) + self.ahead + line * LINE).prefetch(level=2)
                if self.scaling_ahead is not None:
                    strip.fetch_scaling(column + self.scaling_ahead)
        blocks = [Block(strip, column, self.arithmetic.integer_range) for strip in self.strips]
        # Targets with no bfloat16 product do that route's arithmetic in floats.
        rounded = BF16 if format.is_rounded_by(self.arithmetic.route) else product.weight
        return lambda within, i: product.operand(blocks[i], within).to(rounded).to(product.weight)

    def scaling(self, column: Value, vector: int) -> Scaling:
        return scaling_in(self.arithmetic.integer_range, self.strips[vector], column)


@dataclass(frozen=True)
class Stage:
    """The size of a buffer of decoded weights: `columns` of them for each of `outputs`."""

    arithmetic: Arithmetic
    outputs: int

    @property
    def columns(self) -> int:
        fitting = _STAGED_BYTES // (self.outputs * self.arithmetic.product.weight.size)
        span = self.arithmetic.span
        return max(span, fitting - fitting % span)

    @property
    def weight_bytes(self) -> int:
        return self.columns * self.outputs * self.arithmetic.product.weight.size

    @property
    def size(self) -> int:
        scalings = self.columns // self.arithmetic.segment
        return self.weight_bytes + scalings * 2 * self.outputs * F32.size


@dataclass(frozen=True)
class Staged:
    """From a stage that holds the columns from `first` on, in the order that tiles read them."""

    stage: Stage
    buffer: Pointer  # U8
    first: Value
    in_memory: ClassVar = True

    @property
    def lanes(self) -> int:
        return self.buffer.builder.lanes()

    @property
    def vectors(self) -> int:
        return self.stage.outputs // self.lanes

    def fill(self, v: Builder, source: Operands, stop: Value) -> None:
        arithmetic = self.stage.arithmetic
        with v.loop(self.first, stop, BLOCK) as column:
            operand = source.block(column)
            for within in range(0, BLOCK, arithmetic.product.depth):
                for vector in range(self.vectors):
                    self.place(column, within, vector).store(operand(within, vector).view(U32))
        if not arithmetic.scales_segments:
            return
        with v.loop(self.first, stop, arithmetic.segment) as column:
            for vector in range(self.vectors):
                scaling, floats = source.scaling(column, vector), self.scales(column, vector)
                floats.store(scaling.scale)
                if scaling.offset is not None:
                    (floats + self.stage.outputs).store(scaling.offset)

    def block(self, column: Value) -> BlockOperands:
        weight = self.stage.arithmetic.product.weight
        return lambda *place: self.place(column, *place).load(self.lanes).view(weight)

    def scaling(self, column: Value, vector: int) -> Scaling:
        floats, has_offset = self.scales(column, vector), self.stage.arithmetic.weights.offset
        offset = (floats + self.stage.outputs).load(self.lanes) if has_offset else None
        return Scaling(floats.load(self.lanes), offset)

    def place(self, column: Value, within: Index, vector: Index) -> Pointer:
        """U32: a vector of weights for the instruction at column `column + within`."""
        per_column = self.stage.outputs * self.stage.arithmetic.product.weight.size
        block = self.buffer + (column - self.first) * per_column
        return (block + within * per_column).view(U32) + vector * self.lanes

    def scales(self, column: Value, vector: int) -> Pointer:
        """F32: those of the segment at `column`. Any offsets follow the scales of all outputs."""
        segment = (column - self.first) >> self.stage.arithmetic.segment.bit_length() - 1
        floats = (self.buffer + self.stage.weight_bytes).view(F32)
        return floats + segment * (2 * self.stage.outputs) + vector * self.lanes


@dataclass(frozen=True)
class Prefetching:
    """Other operands, which for each block that is read prefetch the next `lines` from `cursor`."""

    operands: Operands
    cursor: Variable  # an address
    lines: Value

    @property
    def in_memory(self) -> bool:
        return self.operands.in_memory

    @property
    def vectors(self) -> int:
        return self.operands.vectors

    @property
    def lanes(self) -> int:
        return self.operands.lanes

    def block(self, column: Value) -> BlockOperands:
        v = column.builder
        with v.loop(self.lines):
            v.pointer(self.cursor.value, U8).prefetch(level=2)
            self.cursor.value += LINE
        return self.operands.block(column)

    def scaling(self, column: Value, vector: int) -> Scaling:
        return self.operands.scaling(column, vector)
