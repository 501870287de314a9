"""What aten operators do with a quantized weight.

Copies, casts, transposes and slices of a stack stay quantized. Products and row lookups go to the
kernels. Everything else runs on the decoded weight, and `explain` shows a `dequantize` for it.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from bitlathe import ops
from bitlathe.compat.torch import GROUPED_MM, TO_COPY, UNSAFE_VIEW, run_composite
from bitlathe.formats.weights import FLOAT_DTYPES
from bitlathe.nn._functions import AS_STORED, TRANSPOSED, is_matrix
from bitlathe.nn._read_only import ReadOnly, read_only, run_decoded
from bitlathe.nn._weight import Arrangement, Handler, QuantizedWeight
from bitlathe.ops._grouped import GROUPED_LINEAR_OP, grouped_linear
from bitlathe.ops._operands import is_observed, is_plain

aten = torch.ops.aten
_OPERATORS: dict[tuple[object, ...], Handler] = {}
# By name, since they exist only once their library is imported.
_SYNONYMS = {"transformers::grouped_mm_fallback": GROUPED_MM}


def _handles(*operators: object, weight_at: int = 0) -> Callable[[Handler], Handler]:
    """The handler is called when the argument at `weight_at` is the only quantized one."""

    def register(handler: Handler) -> Handler:
        _OPERATORS.update({(operator, weight_at): handler for operator in operators})
        return handler

    return register


def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func is aten.copy_.default and args[0] is args[1]:
        return args[0]  # how `load_state_dict` ends, after our hook has done the work
    places = (place for place, arg in enumerate(args) if isinstance(arg, QuantizedWeight))
    if handler := _OPERATORS.get((_SYNONYMS.get(func.name(), func), *places)):
        with torch.no_grad():  # autograd has already seen this operator
            result = handler(*args, **kwargs)
    else:  # composite operators arrive whole in inference mode
        result = run_composite(func, *args, **kwargs)
    if result is NotImplemented:
        return run_decoded(func, args, kwargs, (QuantizedWeight, ReadOnly))
    return result


QuantizedWeight._dispatch = staticmethod(_dispatch)


@_handles(aten.detach.default, aten.alias.default)
def _alias(weight: QuantizedWeight) -> Tensor:
    return weight._viewed(weight._arrangement)


@_handles(aten.view.default, UNSAFE_VIEW, aten.expand.default)
def _same_shape(weight: QuantizedWeight, shape: list[int], **_: object) -> Any:
    return _alias(weight) if tuple(shape) == weight._arrangement.shape else NotImplemented


@_handles(TO_COPY, aten.clone.default)
def _copy(weight: QuantizedWeight, dtype: Any = None, device: Any = None, **_: object) -> Any:
    if (dtype or weight.dtype) not in FLOAT_DTYPES:
        return NotImplemented
    return weight._converted(dtype or weight.dtype, device or weight.device, copy=dtype is None)


@_handles(aten.empty_like.default, aten.zeros_like.default)
def _blank(weight: QuantizedWeight, dtype: Any = None, device: Any = None, **_: object) -> Tensor:
    return weight._packed.new_zeros(weight.shape, dtype=dtype or weight.dtype, device=device)


@_handles(aten.permute.default)
def _permute(weight: QuantizedWeight, order: list[int]) -> Any:
    rank = weight.dim()
    axes = [axis + rank if axis < 0 else axis for axis in order]
    if sorted(axes) != list(range(rank)):
        return NotImplemented
    return weight._viewed(weight._arrangement.permuted(axes))


@_handles(aten.transpose.int, aten.t.default)
def _transpose(weight: QuantizedWeight, first: int = 0, second: int = 1) -> Tensor:
    order = list(range(weight.dim()))
    order[first], order[second] = order[second], order[first]
    return _permute(weight, order)  # type: ignore[no-any-return]


def _is_stack(weight: QuantizedWeight) -> bool:
    """Whether it is `[count, ., .]` with a matrix for each entry, transposed or not."""
    arrangement = weight._arrangement
    return len(arrangement.shape) == len(arrangement.stored) == 3 and arrangement.axes[0] == 0


def _is_joined(weight: QuantizedWeight, axes: tuple[int, int]) -> bool:
    """Whether it is one matrix whose outputs are those of a stack, one entry after another."""
    arrangement = weight._arrangement
    shape, stored = arrangement.shape, arrangement.stored
    return arrangement.axes == axes and len(stored) == 3 and stored[-1] == shape[axes[1]]


@_handles(aten.select.int)
def _select(weight: QuantizedWeight, axis: int, index: int) -> Any:
    if axis != 0 or not isinstance(index, int) or not -len(weight) <= index < len(weight):
        return NotImplemented
    if _is_stack(weight):
        transposed = weight._arrangement.axes[1] == 2
        arrangement = Arrangement.of(weight._arrangement.shape[1:], transposed=transposed)
        return QuantizedWeight(weight._matrices(index % len(weight)), arrangement)
    rows = _index(weight, [torch.full((), index, device=weight.device)])
    return rows if rows is NotImplemented else read_only(rows)


@_handles(aten.unbind.int)
def _unbind(weight: QuantizedWeight, axis: int = 0) -> Any:
    if axis != 0 or not _is_stack(weight):
        return NotImplemented
    return [_select(weight, 0, index) for index in range(len(weight))]


@_handles(aten.slice.Tensor)
def _slice(
    weight: QuantizedWeight, axis: int = 0, start: Any = None, stop: Any = None, step: int = 1
) -> Any:
    if step < 1 or any(isinstance(bound, torch.SymInt) for bound in (start, stop, step)):
        return NotImplemented
    rows = range(weight.shape[axis])[start:stop:step]
    if len(rows) == weight.shape[axis]:
        return _alias(weight)
    if axis != 0 or not rows:
        return NotImplemented
    if is_matrix(weight, AS_STORED):
        indices = torch.arange(rows.start, rows.stop, step, device=weight.device)
        return read_only(ops.embedding(indices, weight._qweight))
    *_, height, width = weight._arrangement.stored
    if (
        _is_joined(weight, AS_STORED)
        and step == 1
        and rows.start % height == rows.stop % height == 0
    ):
        part = weight._matrices(rows.start // height, rows.stop // height)
        return QuantizedWeight(part, Arrangement((len(rows), width), AS_STORED, tuple(part.shape)))
    return NotImplemented


@_handles(aten.split.Tensor, aten.split_with_sizes.default)
def _split(weight: QuantizedWeight, sizes: int | list[int], axis: int = 0) -> Any:
    if axis != 0 or not _is_joined(weight, AS_STORED):
        return NotImplemented
    lengths = [len(part) for part in torch.empty(len(weight), device="meta").split(sizes)]
    parts = [_slice(weight, 0, *span) for span in pairwise(accumulate(lengths, initial=0))]
    return NotImplemented if any(part is NotImplemented for part in parts) else parts


@_handles(aten.index.Tensor)
def _index(weight: QuantizedWeight, indices: list[Tensor | None]) -> Any:
    rows, *others = indices
    if rows is None or others or rows.dtype not in (torch.int64, torch.int32):
        return NotImplemented
    rows = rows.to(weight.device)
    if _is_stack(weight) and type(rows) is Tensor and rows.dim() == 1 and len(rows):
        picked = weight._gathered(rows)
        shape = (len(rows), *weight.shape[1:])
        return QuantizedWeight(
            picked, Arrangement.of(shape, transposed=_is_transposed_stack(weight))
        )
    if not is_matrix(weight, AS_STORED):
        return NotImplemented
    return ops.embedding(torch.where(rows < 0, rows + len(weight), rows), weight._qweight)


@_handles(aten.embedding.default)
def _embedding(weight: QuantizedWeight, indices: Tensor, *_: object) -> Any:
    if not is_matrix(weight, AS_STORED):
        return NotImplemented
    return ops.embedding(indices, weight._qweight)


@_handles(aten.index_select.default)
def _index_select(weight: QuantizedWeight, axis: int, indices: Tensor) -> Any:
    return _embedding(weight, indices) if axis == 0 and indices.dim() == 1 else NotImplemented


@_handles(aten.mm.default, weight_at=1)
def _mm(x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Any:
    if x.dim() != 2:
        return NotImplemented
    if is_matrix(weight, TRANSPOSED):
        return ops.linear(x, weight._qweight, bias)
    if not _is_joined(weight, TRANSPOSED):
        return NotImplemented
    count = weight._arrangement.stored[0]
    biases = [None] * count if bias is None else bias.chunk(count)
    return torch.cat([ops.linear(x, weight._matrices(i), b) for i, b in enumerate(biases)], dim=1)


@_handles(aten.addmm.default, weight_at=2)
def _addmm(bias: Tensor, x: Tensor, weight: QuantizedWeight, beta: Any = 1, alpha: Any = 1) -> Any:
    if beta == alpha == 1 and bias.shape == weight.shape[1:]:
        return _mm(x, weight, bias)
    product = _mm(x, weight)
    if product is NotImplemented:
        return product
    return product.mul_(alpha).add_(bias, alpha=beta) if beta else product.mul_(alpha)


def _is_transposed_stack(weight: QuantizedWeight) -> bool:
    return _is_stack(weight) and weight._arrangement.axes[1] == 2


@_handles(aten.bmm.default, weight_at=1)
def _bmm(x: Tensor, weight: QuantizedWeight) -> Any:
    if x.dim() != 3 or not _is_transposed_stack(weight):
        return NotImplemented
    return ops.linear(x, weight._qweight)


@_handles(aten.mm.default, aten.bmm.default)
def _weight_first(weight: QuantizedWeight, x: Tensor) -> Any:
    stack = _is_stack(weight) and not _is_transposed_stack(weight)
    if x.dim() != weight.dim() or not (stack or is_matrix(weight, AS_STORED)):
        return NotImplemented
    return ops.linear(x.mT, weight._qweight).mT.contiguous()


@_handles(GROUPED_MM, weight_at=1)
def _grouped_mm(x: Tensor, weight: QuantizedWeight, ends: Any = None, *more: Any) -> Any:
    usual = ends is not None and ends.shape == (len(weight),) and x.dim() == 2 and not more
    if not usual or not _is_transposed_stack(weight):
        return NotImplemented
    if is_plain(ends) and not is_observed():
        return grouped_linear(x, ends, weight.shape[2], weight._matrices)
    return GROUPED_LINEAR_OP(x, weight._packed, ends, weight._qweight._description)
