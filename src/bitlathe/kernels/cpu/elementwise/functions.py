"""The functions that formulas call, for vectors of generated code."""

from collections.abc import Callable
from types import SimpleNamespace

from bitlathe.jit import math
from bitlathe.jit.builder import Builder
from bitlathe.jit.types import F32
from bitlathe.jit.values import Operand, Value
from bitlathe.kernels.formulas import Formula, Functions


def vector_functions(v: Builder) -> Functions:
    def on_values(function: Callable[..., Value]) -> Callable[..., Value]:
        return lambda *operands: function(*v.alike(*operands))

    def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
        if not isinstance(if_true, Value):
            if_true = v.constant(if_true, F32, condition.lanes)
        return v.select(condition, if_true, if_false)

    return SimpleNamespace(
        **{name: on_values(getattr(math, name)) for name in math.__all__},
        where=where,
        equal=on_values(Value.equals),
        maximum=v.maximum,
        minimum=v.minimum,
        abs=abs,
    )


def evaluate(formula: Formula, *operands: Value) -> Value:
    result: Value = formula(vector_functions(operands[0].builder), *operands)
    return result
