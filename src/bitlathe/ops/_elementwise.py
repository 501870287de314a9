"""Elementwise modes on quantized tensors, and bool-valued ones on plain tensors."""

from collections.abc import Sequence
from typing import overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from bitlathe.dispatch import UnsupportedError
from bitlathe.formats.names import dtype_name, look_up
from bitlathe.kernels.formulas import MODES, PREDICATES, operand_count
from bitlathe.ops._arrays import PREDICATE_CALLS, Array, apply, require_dense
from bitlathe.ops._qtensor import QTensor, QType, grid_of

_OPERAND_COUNTS = {mode: operand_count(formula) for mode, formula in (MODES | PREDICATES).items()}
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_COMPARABLE = (*_FLOATS, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)


@overload
def elementwise(mode: str, *operands: QTensor, out_type: QType) -> QTensor: ...
@overload
def elementwise(mode: str, *operands: Tensor) -> Tensor: ...


def elementwise(
    mode: str, *operands: QTensor | Tensor, out_type: QType | None = None
) -> QTensor | Tensor:
    """Apply `mode` to operands of one type, which broadcast as in NumPy.

    `QTensor`s give a `QTensor` of `out_type`. Plain tensors give a bool tensor, in the modes
    "isnan", "isinf", "eq", "neq", "lt" and "leq". The result is contiguous.
    """
    if out_type is None and operands and type(mode) is str and not is_dynamo_compiling():
        prepared = PREDICATE_CALLS.recall(mode, operands)
        if prepared is not None:
            return prepared.run(operands, ())  # type: ignore[arg-type]
    count = look_up("mode", mode, _OPERAND_COUNTS)
    if len(operands) != count:
        raise ValueError(f"{mode} takes {count} operand{'s' * (count > 1)}, not {len(operands)}")
    inputs = [_as_array(operand) for operand in operands]
    element = inputs[0].element
    for other in inputs[1:]:
        if other.element != element:
            mixed = f"{dtype_name(element)} and {dtype_name(other.element)}"
            raise UnsupportedError(f"the operands of {mode} must have one type, not {mixed}")
    if mode in PREDICATES and (mode not in MODES or isinstance(element, torch.dtype)):
        return _bool_valued(mode, inputs, out_type)
    if isinstance(element, torch.dtype):
        raise UnsupportedError(
            f"{mode} takes QTensors, not plain {dtype_name(element)} tensors: see QType.quantize"
        )
    grid = grid_of(f"the out_type of {mode}", out_type)
    assert out_type is not None
    return QTensor._of(apply(mode, inputs, grid), out_type)


def _as_array(operand: object) -> Array:
    if isinstance(operand, QTensor):
        return operand._array
    if not isinstance(operand, Tensor):
        raise TypeError(f"an operand must be a QTensor or a tensor, not {type(operand).__name__}")
    tensor = require_dense("an operand", operand)
    return Array(tensor, tensor.shape)


def _bool_valued(mode: str, inputs: Sequence[Array], out_type: QType | None) -> Tensor:
    element, allowed = inputs[0].element, _COMPARABLE if len(inputs) == 2 else _FLOATS
    if element not in allowed:
        listed = ", ".join(map(dtype_name, allowed))
        raise UnsupportedError(f"{mode} takes tensors of {listed}; not {dtype_name(element)}")
    if out_type is not None:
        raise UnsupportedError(
            f"{mode} of plain {dtype_name(element)} tensors gives bools, so it takes no out_type"
        )
    return apply(mode, inputs, torch.bool).stored
