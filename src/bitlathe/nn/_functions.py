"""Whole calls on a quantized weight, caught before torch breaks them into operators."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional

from bitlathe import ops
from bitlathe.nn._read_only import READERS, refuse_write
from bitlathe.nn._weight import FUNCTIONS, QuantizedWeight, handles_function
from bitlathe.ops._embedding import EMBEDDING_OP
from bitlathe.ops._linear import traced_linear

AS_STORED, TRANSPOSED = (0, 1), (1, 0)


def is_matrix(weight: object, axes: tuple[int, int]) -> bool:
    return isinstance(weight, QuantizedWeight) and weight._matrix_axes == axes


def _is_activation(x: object) -> bool:
    return isinstance(x, Tensor) and not isinstance(x, QuantizedWeight)


def _is_bias(bias: object, outputs: int) -> bool:
    return bias is None or (isinstance(bias, Tensor) and bias.shape == (outputs,))


def _multiply(x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    if is_compiling():
        return traced_linear(x, weight._packed, bias, weight._qweight._description)
    return ops.linear(x, weight._qweight, bias)


def look_up(indices: Tensor, weight: QuantizedWeight) -> Tensor:
    if is_compiling():
        return EMBEDDING_OP(indices, weight._packed, weight._qweight._description)  # type: ignore[no-any-return]
    return ops.embedding(indices, weight._qweight)


@handles_function(functional.linear)
def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if is_matrix(weight, AS_STORED) and _is_activation(input) and _is_bias(bias, weight.shape[0]):
        return _multiply(input, weight, bias)
    return NotImplemented


@handles_function(torch.matmul, Tensor.matmul, Tensor.__matmul__)
def _matmul(input: Any, other: Any, **options: Any) -> Any:
    if is_matrix(other, TRANSPOSED) and _is_activation(input) and not options:
        return _multiply(input, other, None)
    return NotImplemented


@handles_function(torch.addmm, Tensor.addmm)
def _addmm(input: Any, mat1: Any = None, mat2: Any = None, *more: Any, **options: Any) -> Any:
    usual = is_matrix(mat2, TRANSPOSED) and _is_activation(mat1) and not (more or options)
    if usual and mat1.dim() == 2 and _is_bias(input, mat2.shape[1]):
        return _multiply(mat1, mat2, input)
    return NotImplemented


@handles_function(functional.embedding)
def _embedding(
    input: Tensor,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if not is_matrix(weight, AS_STORED):
        return NotImplemented
    rows = look_up(input, weight)
    if max_norm is None:
        return rows
    # torch would rescale these rows in the table itself; the output is the same.
    return rows.reshape(-1, rows.shape[-1]).renorm(norm_type, 0, max_norm).view_as(rows)


@handles_function(functional.embedding_bag)
def _embedding_bag(input: Tensor, weight: Any, *args: Any, **options: Any) -> Any:
    """Decode the rows in use, and let torch pool from that small table."""
    if not is_matrix(weight, AS_STORED) or is_compiling():
        return NotImplemented
    indices, padding = input.flatten(), options.get("padding_idx")
    if padding is not None:
        indices = torch.cat([indices, indices.new_tensor([padding % weight.shape[0]])])
    used, places = indices.unique(return_inverse=True)
    if padding is not None:
        options["padding_idx"] = int(places[-1])
    places = places[: input.numel()].view_as(input).to(input.dtype)
    return functional.embedding_bag(places, look_up(used, weight), *args, **options)


@handles_function(Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _stay_frozen(weight: Tensor, requires_grad: bool = True) -> Tensor:
    if requires_grad:
        warnings.warn(
            "quantized weights stay frozen; to train a layer, leave it in float with `layers=`",
            stacklevel=1,
        )
    return weight


@handles_function(Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(weight: Tensor, data: Tensor) -> None:
    if not isinstance(weight, QuantizedWeight):
        weight.data = data.dequantize().contiguous()
    elif isinstance(data, QuantizedWeight) and data.shape == weight.shape:
        contents = QuantizedWeight(data._qweight, data._arrangement, data._error)
        if (data.dtype, data.device) != (weight.dtype, weight.device):
            weight.data = contents
        weight._hold(data._qweight, data._arrangement, data._error)
    else:
        refuse_write()


@handles_function(Tensor.share_memory_)
def _share_memory(weight: QuantizedWeight) -> Tensor:
    weight._packed.share_memory_()
    return weight


FUNCTIONS[Tensor.is_shared] = lambda weight: weight._packed.is_shared()
FUNCTIONS[Tensor.is_pinned] = lambda weight: weight._packed.is_pinned()
FUNCTIONS[Tensor.pin_memory] = lambda weight: weight._around(weight._packed.pin_memory())
FUNCTIONS[Tensor.record_stream] = lambda weight, stream: weight._packed.record_stream(stream)
FUNCTIONS.update({getattr(Tensor, name): reader for name, reader in READERS.items()})
