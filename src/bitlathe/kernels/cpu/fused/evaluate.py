"""Expressions as vector code."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch

from bitlathe.formats.qtypes import QINT8
from bitlathe.jit import math
from bitlathe.jit.builder import Builder
from bitlathe.jit.types import BOOL, F32, I32, I64, TYPE_OF, U8, Type
from bitlathe.jit.values import Index, Pointer, Value
from bitlathe.kernels.cpu.code_range import CodeRange
from bitlathe.kernels.cpu.elementwise.codes import round_to_codes
from bitlathe.kernels.cpu.elementwise.functions import evaluate as evaluate_formula
from bitlathe.kernels.expressions import REDUCTIONS, Expression, Operand
from bitlathe.kernels.formulas import FORMULAS

Known = dict[Expression, Value]


def larger(a: Value, b: Value) -> Value:
    """NaN if either is."""
    return a.builder.select((a > b) | a.differs(a), a, b)


def _smaller(a: Value, b: Value) -> Value:
    return a.builder.select((a < b) | a.differs(a), a, b)


# Any other operation is one of `FORMULAS`.
_OPERATIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "div": operator.truediv,
    "quotient": operator.floordiv,  # toward zero, and only by positive numbers
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "eq": Value.equals,
    "ne": Value.differs,
    "maximum": larger,
    "minimum": _smaller,
    "sqrt": math.sqrt,
    "where": lambda condition, *branches: condition.builder.select(condition, *branches),
    "to_code": lambda x, *ends: CodeRange.of(*ends).codes(x),
    "to_qint8": lambda steps: round_to_codes(steps, QINT8),
    "from_code": lambda code, *ends: CodeRange.of(*ends).values(code),
}


def stored_type(dtype: torch.dtype) -> Type:
    return U8 if dtype == torch.bool else TYPE_OF[dtype]


def computed_type(dtype: torch.dtype) -> Type:
    return BOOL if dtype == torch.bool else F32 if dtype.is_floating_point else TYPE_OF[dtype]


def _converted(value: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.bool:
        return value.differs(0)
    if value.type.is_float and not dtype.is_floating_point:
        # C leaves a float that is out of range undefined. Like x86, we make it the least integer.
        least = float(torch.iinfo(dtype).min)
        value = value.builder.select((value >= least) & (value < -least), value, least)
    return value.to(stored_type(dtype)).to(computed_type(dtype))


def evaluate(
    v: Builder,
    root: Expression,
    known: Known,
    read: Callable[[Operand], Value],
    own: Mapping[str, Callable[[Expression, Callable[[Expression], Value]], Value]] = {},
) -> Value:
    """`known` has the reductions, and gains all that is computed here.

    `own` has the caller's operations, which are given a way to evaluate the operands they need.
    """
    value = partial(evaluate, v, known=known, read=read, own=own)
    if root not in known and root.op in own:
        known[root] = own[root.op](root, value)
    if root not in known:
        operands = [*map(value, root.operands)]
        if root.op == "load":
            known[root] = read(root.detail)
        elif root.op == "constant":
            known[root] = v.constant(root.detail, computed_type(root.dtype))
        elif root.op == "cast":
            known[root] = _converted(operands[0], root.dtype)
        elif root.op in _OPERATIONS:
            known[root] = _OPERATIONS[root.op](*operands)
        else:
            known[root] = evaluate_formula(FORMULAS[root.op], *operands)
    return known[root]


def uniform_parts(root: Expression) -> list[Expression]:
    """Those with one value for a whole row, operands first."""
    uniform: dict[Expression, None] = {}
    for part in (*root.parts, root):
        if part.op == "load":
            if getattr(part.detail, "step", 1) == 0:
                uniform[part] = None
        elif part.op in REDUCTIONS or all(operand in uniform for operand in part.operands):
            uniform[part] = None
    return list(uniform)


@dataclass(frozen=True)
class Row:
    """One row of an operand. With `count`, only that many lanes touch memory."""

    operand: Operand
    address: Value
    step: Value

    def advanced(self, elements: Value) -> "Row":
        size = 1 if self.operand.counts else self.operand.dtype.itemsize
        return Row(self.operand, self.address + elements * size, self.step)

    def read(self, column: Index, lanes: int, count: Value | None = None) -> Value:
        v, operand = self.address.builder, self.operand
        if operand.counts:
            if operand.dtype != torch.int64:  # a `scalar`
                return self.address.to(I32).view(computed_type(operand.dtype))
            if operand.step == 0:
                return self.address
            return self.address + (v.constant(list(range(lanes)), I64) + column) * self.step
        if operand.step == 0:
            values = self._start.load()
        elif operand.step == 1:
            values = (self._start + column).load(lanes, count=count)
        else:
            staging = v.stack(self._start.type, lanes)
            staging.store(v.constant(0, staging.type, lanes))
            with v.loop(lanes if count is None else v.minimum(count, lanes)) as lane:
                (staging + lane).store((self._start + (lane + column) * self.step).load())
            values = staging.load(lanes)
        if operand.dtype == torch.bool:
            return values.differs(0)
        return values.to(computed_type(operand.dtype))

    def write(self, column: Index, values: Value, count: Value | None = None) -> None:
        v, values = self.address.builder, values.to(self._start.type)
        if self.operand.step is not None:
            (self._start + column).store(values, count=count)
            return
        staging = v.stack(values.type, values.lanes)
        staging.store(values)
        with v.loop(values.lanes if count is None else v.minimum(count, values.lanes)) as lane:
            (self._start + (lane + column) * self.step).store((staging + lane).load())

    def at(self, column: Index) -> Pointer:
        """In a contiguous row."""
        return self._start + column

    @property
    def _start(self) -> Pointer:
        return self.address.builder.pointer(self.address, stored_type(self.operand.dtype))
