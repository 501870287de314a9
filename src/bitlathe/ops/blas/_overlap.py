"""Refusing outputs that share memory. The tests are exact: columns of one matrix do not overlap."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

_MOST_WORK = 1 << 20  # for NumPy's search; views that defeat it count as overlapping


class _Span(NamedTuple):
    start: int
    stop: int
    name: str
    tensor: Tensor


def check_disjoint(
    written: Iterable[tuple[str, Tensor]], read: Iterable[tuple[str, Tensor]]
) -> None:
    """No written element may be another element of any of these."""
    spans = [
        (_Span(tensor.data_ptr(), tensor.data_ptr() + extent(tensor), name, tensor), is_written)
        for is_written, named in ((True, written), (False, read))
        for name, tensor in named
        if tensor.numel() and tensor.data_ptr()
    ]
    spans.sort(key=lambda entry: entry[0].start)
    writers: list[_Span] = []  # those that may reach as far as the sweep has come
    readers: list[_Span] = []
    for span, is_written in spans:
        writers = [other for other in writers if other.stop > span.start]
        if is_written:
            if _overlaps_itself(span):
                raise ValueError(f"{span.name} is written, but its elements overlap in memory")
            readers = [other for other in readers if other.stop > span.start]
        for other in writers + readers if is_written else writers:
            if _share_memory(span.tensor, other.tensor):
                output, victim = (span, other) if is_written else (other, span)
                another = "another " if output.name == victim.name else ""
                raise ValueError(
                    f"{output.name} is written, but it overlaps {another}{victim.name} in memory"
                )
        (writers if is_written else readers).append(span)


def extent(tensor: Tensor) -> int:
    """Bytes from the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in axes)) * tensor.itemsize


def _overlaps_itself(span: _Span) -> bool:
    tensor = span.tensor
    if tensor.is_contiguous():
        return False
    if tensor.nbytes > span.stop - span.start:
        return True
    axes = sorted(axis for axis in zip(tensor.stride(), tensor.shape, strict=True) if axis[1] > 1)
    reach = 0
    for stride, size in axes:
        if stride <= reach:  # the axes interleave, so only counting can tell
            offsets = np.add.reduce(np.meshgrid(*(np.arange(n) * step for step, n in axes)))
            return len(np.unique(offsets)) < tensor.numel()
        reach += (size - 1) * stride
    return False


def _share_memory(first: Tensor, second: Tensor) -> bool:
    try:
        return np.shares_memory(_outline(first), _outline(second), max_work=_MOST_WORK)  # type: ignore[arg-type,unused-ignore]
    except np.exceptions.TooHardError:
        return True


def _outline(tensor: Tensor) -> NDArray[Any]:
    """An array at the tensor's addresses. Nothing reads it, so the device does not matter."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
