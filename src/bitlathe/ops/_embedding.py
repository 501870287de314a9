"""Looking up rows of a quantized table."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from bitlathe.dispatch import record
from bitlathe.formats.canonical import Header
from bitlathe.formats.names import dtype_name
from bitlathe.kernels.axes import contiguous_strides
from bitlathe.kernels.problems.linear import LookupProblem
from bitlathe.kernels.tables.lookup import EMBEDDING
from bitlathe.ops._operands import (
    allocator,
    dense,
    is_observed,
    is_plain,
    readable,
    require_device,
    require_tensor,
)
from bitlathe.ops._qweight import QWeight, require_qweight
from bitlathe.ops._registry import define, header_of, weight_of

_FEW_INDICES = 48  # Python finds the extremes of so few sooner than torch does
_Run = Callable[[Tensor, Tensor], Tensor]  # takes the indices and the weight's bytes


def embedding(indices: Tensor, weight: QWeight) -> Tensor:
    """The rows of `weight` that `indices` names. Only those rows are decoded."""
    eager = not is_dynamo_compiling()
    if eager and type(weight) is QWeight:
        run: _Run | None = weight._prepared.recall("embedding", [indices])
        if run is None and is_plain(indices) and not is_observed():
            run = _prepare(indices, weight)
        if run is not None:
            return run(indices, weight._buffer)
    require_tensor("indices", indices)
    require_qweight(weight)
    if eager and indices.is_nested:
        parts = [embedding(part, weight) for part in indices.unbind()]
        return torch.nested.as_nested_tensor(parts, layout=indices.layout)
    out: Tensor = EMBEDDING_OP(dense(indices), weight._buffer, weight._description)
    return out


def _prepare(indices: Tensor, weight: QWeight) -> _Run:
    """For plain tensors like this one. Each call checks its values; the rest is checked once."""
    _check(indices, weight._header, weight.device)
    layout, count = weight._layout, indices.numel()
    choice, kernel = EMBEDDING.choose(
        LookupProblem(weight._header.format, weight.dtype, weight.device.type)
    )
    shape = (*indices.shape, layout.columns)
    allocate = allocator(shape, contiguous_strides(shape), weight.dtype, indices.device)

    def run(indices: Tensor, buffer: Tensor) -> Tensor:
        record(choice)
        out = allocate()
        if count:
            for index in _extremes(indices, count):
                if not 0 <= index < layout.rows:
                    size = f"a table of {layout.rows} rows"
                    raise IndexError(f"index {index} is out of range for {size}")
            kernel(layout, buffer, indices.long(), out)
        return out

    weight._prepared.keep("embedding", [indices], run)
    return run


def _extremes(indices: Tensor, count: int) -> list[int]:
    if indices.is_cuda and torch.cuda.is_current_stream_capturing():
        return []  # a CUDA graph cannot wait for them; its kernel gives NaN for a bad one
    if count == 1:
        return [int(indices.item())]
    if count > _FEW_INDICES:
        return [*map(int, indices.aminmax())]
    values = indices.flatten().tolist()
    return [min(values), max(values)]


def _check(indices: Tensor, header: Header, device: torch.device) -> None:
    if len(header.shape) != 2:
        raise ValueError(f"a table has two axes; this weight has shape {list(header.shape)}")
    if indices.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"indices must be int64 or int32, not {dtype_name(indices.dtype)}")
    require_device("index tensor", indices, device)


def _run_op(indices: Tensor, buffer: Tensor, description: str) -> Tensor:
    indices, weight = readable("index tensor", indices), weight_of(buffer, description)
    run: _Run = weight._prepared.recall("embedding", [indices]) or _prepare(indices, weight)
    return run(indices, weight._buffer)


def _allocate(indices: Tensor, buffer: Tensor, description: str) -> Tensor:
    header = header_of(description)
    _check(indices, header, buffer.device)
    return indices.new_empty((*indices.shape, header.shape[1]), dtype=header.dtype)


def _run_batched(_: Any, axes: tuple[int | None, ...], *arguments: Any) -> tuple[Tensor, Any]:
    if axes[1] is not None:
        raise NotImplementedError("vmap over a batch of quantized tables is not supported")
    return EMBEDDING_OP(*arguments), axes[0]


EMBEDDING_OP = define(
    "embedding(Tensor indices, Tensor weight, str description) -> Tensor", _run_op, _allocate
)
torch.library.register_vmap(EMBEDDING_OP, _run_batched)
