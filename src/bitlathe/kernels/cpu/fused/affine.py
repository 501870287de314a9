"""Evaluating an epilogue so that what varies from pixel to pixel meets one multiply-add.

Bias, batch norm, zero points and the scales of codes differ only between channels. Multiplied out,
they become a coefficient and a shift, which LLVM computes once, outside the loop over pixels.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from bitlathe.jit.builder import Builder
from bitlathe.jit.types import F32
from bitlathe.jit.values import Value
from bitlathe.kernels.cpu.code_range import CodeRange
from bitlathe.kernels.cpu.fused.evaluate import Known, evaluate
from bitlathe.kernels.expressions import Expression, Operand


@dataclass(frozen=True)
class Affine:
    """`shift`, plus each term's varying value times its coefficient."""

    shift: Value
    terms: dict[Value, Value] = field(default_factory=dict)

    @classmethod
    def of(cls, varying: Value) -> Affine:
        v = varying.builder  # LLVM drops these two, which change no float
        return cls(v.constant(-0.0, F32), {varying: v.constant(1, F32)})

    def __add__(self, other: Affine) -> Affine:
        common = {x: c + other.terms[x] for x, c in self.terms.items() if x in other.terms}
        return Affine(self.shift + other.shift, self.terms | other.terms | common)

    def __mul__(self, factor: Value | float) -> Affine:
        return Affine(self.shift * factor, {x: c * factor for x, c in self.terms.items()})

    def value(self) -> Value:
        total = self.shift
        for x, coefficient in reversed(self.terms.items()):  # the totals are the last to arrive
            total = x.builder.multiply_add(x, coefficient, total)
        return total


@dataclass
class Folding:
    """One pixel's evaluation."""

    v: Builder
    known: Known  # at first, the loads that all pixels share
    forms: dict[Expression, Affine]  # at first, the totals
    read: Callable[[Operand], Value]

    def __post_init__(self) -> None:
        self._shared = {load.detail for load in self.known}

    def value(self, x: Expression) -> Value:
        if x not in self.known:
            form = self._multiplied_out(x)
            self.known[x] = self._operation(x) if form is None else form.value()
        return self.known[x]

    def _operation(self, x: Expression) -> Value:
        if x.op == "to_code":
            return self._code(*x.operands)
        for operand in x.operands:
            self.value(operand)
        return evaluate(self.v, x, self.known, self.read)

    def _code(self, x: Expression, *ends: Expression) -> Value:
        """A ReLU only raises the level at which codes saturate."""
        levels, is_rectified = CodeRange.of(*map(self.value, ends)), x.op == "relu"
        steps = self._form(x.operands[0] if is_rectified else x) * levels.inverse
        return levels.nearest(steps.value(), rectified=is_rectified)

    def _form(self, x: Expression) -> Affine:
        if self._is_shared(x):
            return Affine(self.value(x))
        return self._multiplied_out(x) or Affine.of(self.value(x))

    def _multiplied_out(self, x: Expression) -> Affine | None:
        if x in self.forms or x.dtype != torch.float32 or self._is_shared(x):
            return self.forms.get(x)
        match x.op, x.operands:
            case "add", (a, b):
                self.forms[x] = self._form(a) + self._form(b)
            case "sub", (a, b):
                self.forms[x] = self._form(a) + self._form(b) * -1.0
            case "mul", operands if any(map(self._is_shared, operands)):
                varying, factor = sorted(operands, key=self._is_shared)
                self.forms[x] = self._form(varying) * self.value(factor)
            case "from_code", (code, *ends):
                levels = CodeRange.of(*map(self.value, ends))
                steps = Affine.of(self.value(code).to(F32)) + Affine(-levels.zero)
                self.forms[x] = steps * levels.scale
        return self.forms.get(x)

    def _is_shared(self, x: Expression) -> bool:
        return self._shared.issuperset(x.sources)
