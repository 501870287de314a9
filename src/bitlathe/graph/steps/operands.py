"""From an expression over views to one that a kernel can take."""

from collections.abc import Iterable
from dataclasses import replace

from bitlathe.dispatch import Choice
from bitlathe.graph.views import COUNTER, View
from bitlathe.kernels.expressions import Expression, Operand, load
from bitlathe.kernels.steps import Slot


def with_operands(value: Expression) -> tuple[Expression, list[View]]:
    """The expression as a kernel knows it, and the views that its operands stand for."""
    views = [source for source in value.sources if isinstance(source, View)]
    operands = {view: operand_of(number, view) for number, view in enumerate(views, start=1)}
    return value.substitute(lambda source: load(operands.get(source, source))), views


def operand_of(number: int, view: View) -> Operand:
    step = view.strides[-1] if view.strides[-1] in (0, 1) else None
    return Operand(number, view.dtype, step, view.buffer is COUNTER)


def with_epilogue(choice: Choice, epilogue: Expression, *notes: str) -> Choice:
    then = [f"then {epilogue}"] * (str(epilogue) != "copy")
    return replace(choice, problem=", ".join([choice.problem, *notes, *then]))


def flat(rows: Iterable[Iterable[Slot]]) -> list[Slot]:
    return [slot for row in rows for slot in row]
