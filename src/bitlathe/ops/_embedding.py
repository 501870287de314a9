"""Looking up rows of a quantized table."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from bitlathe.dispatch import ISA_LIMIT, record
from bitlathe.formats.canonical import Header
from bitlathe.formats.names import dtype_name
from bitlathe.kernels.lookup import EMBEDDING
from bitlathe.kernels.problems import LookupProblem
from bitlathe.ops._operands import (
    dense,
    is_observed,
    is_plain,
    readable,
    require_device,
    require_qweight,
    require_tensor,
)
from bitlathe.ops._qweight import QWeight
from bitlathe.ops._registry import define, header_of, weight_of


def embedding(indices: Tensor, weight: QWeight) -> Tensor:
    """The rows of `weight` that `indices` names. Only those rows are decoded."""
    require_tensor("indices", indices)
    require_qweight(weight)
    if not is_dynamo_compiling():
        if is_plain(indices) and not is_observed():
            return _run(indices, weight)
        if indices.is_nested:
            parts = [embedding(part, weight) for part in indices.unbind()]
            return torch.nested.as_nested_tensor(parts, layout=indices.layout)
        indices = dense(indices)
    out: Tensor = EMBEDDING_OP(indices, weight._buffer, weight._description)
    return out


def _run(indices: Tensor, weight: QWeight) -> Tensor:
    out = _allocate_for(indices, weight._header, weight.device)
    key = ("embedding", ISA_LIMIT.get())
    prepared = weight._prepared.get(key)
    if prepared is None:
        problem = LookupProblem(weight._header.format, weight.dtype, weight.device.type)
        prepared = weight._prepared[key] = EMBEDDING.choose(problem)
    choice, kernel = prepared
    record(choice)
    if indices.numel():
        rows = weight._layout.rows
        for index in map(int, indices.aminmax()):
            if not 0 <= index < rows:
                raise IndexError(f"index {index} is out of range for a table of {rows} rows")
        kernel(weight._layout, weight._buffer, indices.long(), out)
    return out


def _allocate_for(indices: Tensor, header: Header, device: torch.device) -> Tensor:
    if len(header.shape) != 2:
        raise ValueError(f"a table has two axes; this weight has shape {list(header.shape)}")
    if indices.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"indices must be int64 or int32, not {dtype_name(indices.dtype)}")
    require_device("index tensor", indices, device)
    return indices.new_empty((*indices.shape, header.shape[1]), dtype=header.dtype)


def _run_op(indices: Tensor, buffer: Tensor, description: str) -> Tensor:
    return _run(readable("index tensor", indices), weight_of(buffer, description))


def _allocate(indices: Tensor, buffer: Tensor, description: str) -> Tensor:
    return _allocate_for(indices, header_of(description), buffer.device)


def _run_batched(_: Any, axes: tuple[int | None, ...], *arguments: Any) -> tuple[Tensor, Any]:
    if axes[1] is not None:
        raise NotImplementedError("vmap over a batch of quantized tables is not supported")
    return EMBEDDING_OP(*arguments), axes[0]


EMBEDDING_OP = define(
    "embedding(Tensor indices, Tensor weight, str description) -> Tensor", _run_op, _allocate
)
torch.library.register_vmap(EMBEDDING_OP, _run_batched)
