"""What a fused loop or an epilogue computes for one element, as a graph of operations.

Equal expressions are one object, so shared parts are computed once and comparing costs nothing.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch

REDUCTIONS = ("sum", "max")  # along the row, which is a loop's last axis
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
HALVES = (torch.float16, torch.bfloat16)

_existing: WeakValueDictionary[Hashable, Expression] = WeakValueDictionary()


def _operator(op: str, *, reflected: bool = False) -> Callable[[Expression, Any], Expression]:
    return lambda self, other: apply(op, *((other, self) if reflected else (self, other)))


@dataclass(frozen=True, eq=False)
class Expression:
    """Halves are computed in F32: only a `cast` or a `load` has such a type."""

    op: str
    dtype: torch.dtype
    operands: tuple[Expression, ...]
    detail: Any  # a constant's number, or what a load reads

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __lt__, __gt__ = _operator("lt"), _operator("gt")

    def __neg__(self) -> Expression:
        return apply("neg", self)

    def to(self, dtype: torch.dtype) -> Expression:
        return self if dtype == self.dtype else interned("cast", dtype, (self,))

    @cached_property
    def parts(self) -> tuple[Expression, ...]:
        """All that it is made of, operands first, without itself."""
        return tuple(dict.fromkeys(part for x in self.operands for part in (*x.parts, x)))

    @property
    def sources(self) -> list[Any]:
        return [part.detail for part in (*self.parts, self) if part.op == "load"]

    @property
    def before_storing(self) -> Expression:
        """Without a last rounding to a half, which storing it does anyway."""
        return self.operands[0] if self.op == "cast" and self.dtype in HALVES else self

    @property
    def operands_read(self) -> list[Operand]:
        """In the order of their numbers."""
        operands = (source for source in self.sources if isinstance(source, Operand))
        return sorted(operands, key=lambda operand: operand.number)

    @cached_property
    def reduces(self) -> bool:
        return self.op in REDUCTIONS or any(operand.reduces for operand in self.operands)

    def substitute(self, replacement: Callable[[Any], Expression]) -> Expression:
        """With each load replaced by the expression for its source."""
        new: dict[Expression, Expression] = {}
        for part in (*self.parts, self):
            operands = tuple(new[operand] for operand in part.operands)
            if part.op == "load":
                new[part] = replacement(part.detail)
            else:
                new[part] = interned(part.op, part.dtype, operands) if operands else part
        return new[self]

    def __reduce__(self) -> tuple[Any, ...]:
        return interned, (self.op, self.dtype, self.operands, self.detail)

    def __str__(self) -> str:
        steps = (part.op for part in (*self.parts, self) if part.operands and part.op != "cast")
        return " ".join(steps) or "copy"


def interned(
    op: str, dtype: torch.dtype, operands: tuple[Expression, ...] = (), detail: Any = None
) -> Expression:
    """The one expression with these fields."""
    key = op, dtype, operands, repr(detail) if op == "constant" else detail  # 0.0 is not -0.0
    return _existing.setdefault(key, Expression(op, dtype, operands, detail))


def load(source: Any) -> Expression:
    """`source` is hashable and has a `dtype`."""
    return interned("load", source.dtype, detail=source)


def constant(number: float, dtype: torch.dtype) -> Expression:
    """Rounded or wrapped as torch would."""
    wide = torch.float64 if isinstance(number, float) else torch.int64
    rounded = torch.tensor(number, dtype=wide, device="cpu").to(dtype).item()
    return interned("constant", dtype, detail=rounded)


def scalar(number: int, dtype: torch.dtype) -> Expression:
    """The operand `number` as a float32 or int32 whose bits stand in place of its address."""
    return load(Operand(number, dtype, 0, counts=True))


def scalar_bits(value: float, dtype: torch.dtype) -> int:
    return int.from_bytes(struct.pack("<f" if dtype.is_floating_point else "<i", value), "little")


def apply(op: str, *operands: Expression | float) -> Expression:
    """Operands have one type, which numbers take too."""
    dtype = next(x.dtype for x in operands if isinstance(x, Expression))
    alike = tuple(x if isinstance(x, Expression) else constant(x, dtype) for x in operands)
    return interned(op, torch.bool if op in COMPARISONS else dtype, alike)


def where(condition: Expression, if_true: Expression, if_false: Expression) -> Expression:
    return interned("where", if_true.dtype, (condition, if_true, if_false))


def softmax(x: Expression) -> Expression:
    weights = apply("exp", x - apply("max", x))
    return weights * (1.0 / apply("sum", weights))


def safe_softmax(x: Expression) -> Expression:
    """A row that is hidden whole gives zeros."""
    return where(apply("eq", apply("max", x), -torch.inf), constant(0.0, x.dtype), softmax(x))


def gather(base: Expression, offset: Expression) -> Expression:
    """What lies `offset` elements past the one that the load `base` would read."""
    return interned("gather", base.dtype, (base, offset))


def checked(
    fault: Expression, index: Expression, lowest: Expression, size: Expression
) -> Expression:
    """`index`, counted from the end if negative. One out of range is noted where `fault` loads."""
    return interned("checked", torch.int64, (fault, index, lowest, size))


def to_code(x: Expression, low: Expression, high: Expression) -> Expression:
    """The int8 code of the nearest level in that range."""
    return interned("to_code", torch.int8, (x, low, high))


def to_qint8(steps: Expression) -> Expression:
    """The nearest int8, with ties away from zero."""
    return interned("to_qint8", torch.int8, (steps,))


def from_code(code: Expression, low: Expression, high: Expression) -> Expression:
    return interned("from_code", torch.float32, (code, low, high))


@dataclass(frozen=True)
class Operand:
    """A kernel's view of a source: which one it is, and how it advances along the row."""

    number: int
    dtype: torch.dtype
    step: int | None  # 0 or 1, or None for a step that is given at run time
    counts: bool = False  # it lies nowhere: an element's value is its address


@dataclass(frozen=True)
class Totals:
    """The source that stands, in an epilogue, for what the matmul or convolution summed."""

    dtype: torch.dtype = torch.float32
