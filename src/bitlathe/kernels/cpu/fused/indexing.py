"""The two operations of a loop that follow indices: `gather` and `checked`."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import or_

import torch

from bitlathe.jit.types import I64
from bitlathe.jit.values import Index, Value
from bitlathe.kernels.cpu.fused.evaluate import Row, computed_type, stored_type
from bitlathe.kernels.expressions import Expression, Operand


@dataclass(frozen=True)
class Lanes:
    """The columns that one step along a row computes. With `count`, only that many are real."""

    rows: list[Row]
    column: Index
    lanes: int
    count: Value | None

    def read(self, operand: Operand) -> Value:
        return self.rows[operand.number].read(self.column, self.lanes, self.count)

    def gather(self, x: Expression, value: Callable[[Expression], Value]) -> Value:
        """An offset that holds for the whole row, as in an embedding, costs one vector load."""
        base: Operand = x.operands[0].detail
        row, offsets = self.rows[base.number], value(x.operands[1])
        if offsets.lanes == 1:
            return row.advanced(offsets).read(self.column, self.lanes, self.count)
        v, type = offsets.builder, stored_type(x.dtype)
        places, found = v.stack(I64, self.lanes), v.stack(type, self.lanes)
        places.store(offsets + (self._numbers(offsets) + self.column) * row.step)
        found.store(v.constant(0, type, self.lanes))
        start = v.pointer(row.address, type)
        with v.loop(self.lanes if self.count is None else self.count) as lane:
            (found + lane).store((start + (places + lane).load()).load())
        values = found.load(self.lanes)
        return values.differs(0) if x.dtype == torch.bool else values.to(computed_type(x.dtype))

    def checked(self, x: Expression, value: Callable[[Expression], Value]) -> Value:
        """A bad index becomes 0, and is noted for Python to raise: a flag, the index, the size."""
        index, lowest, size = map(value, x.operands[1:])
        v, is_bad = index.builder, (index < lowest) | (index >= size)
        if self.count is not None and index.lanes > 1:
            is_bad &= self._numbers(index) < self.count
        with v.when(v.reduce(is_bad, or_)):
            fault = v.pointer(self.rows[x.operands[0].detail.number].address, I64)
            culprit = v.reduce(v.select(is_bad, index, -(1 << 63)), v.maximum)
            for slot, number in enumerate((v.index(1), culprit, size)):
                (fault + slot).store(number)
        return v.select(is_bad, 0 * index, v.select(index < 0, index + size, index))

    def _numbers(self, like: Value) -> Value:
        return like.builder.constant(list(range(self.lanes)), I64)
