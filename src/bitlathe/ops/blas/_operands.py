"""From what users pass (tensors, arrays, lists of them, numbers, types) to operands, and back."""

from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bitlathe.compat.torch import base_of
from bitlathe.dispatch import UnsupportedError
from bitlathe.formats.names import dtype_name
from bitlathe.kernels.problems.blas import Strided
from bitlathe.kernels.problems.blas_types import HALVES, Given
from bitlathe.ops._operands import is_observed, require_memory

Array: TypeAlias = Tensor | NDArray[Any]
Arrays: TypeAlias = Array | Sequence[Array]
Scalar: TypeAlias = complex | np.generic | Array
DType: TypeAlias = torch.dtype | np.dtype[Any] | type | str | None

_NUMPY_NAMES = (
    "float16 bfloat16 float32 float64 complex64 complex128 bool "
    "int8 int16 int32 int64 uint8 uint16 uint32 uint64"
)
_DTYPES = {name: getattr(torch, name) for name in _NUMPY_NAMES.split()}


def is_list(value: object) -> bool:
    return isinstance(value, list | tuple)


def instances(**arguments: Any) -> list[tuple[Any, ...]]:
    """The arguments of each instance. Lists give one item to each; anything else is shared."""
    lengths = {name: len(value) for name, value in arguments.items() if is_list(value)}
    if not lengths:
        return [tuple(arguments.values())]
    if len(set(lengths.values())) > 1:
        counts = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise ValueError(f"the lists of a batch must have one length: {counts}")
    count = max(lengths.values())
    columns = (value if is_list(value) else [value] * count for value in arguments.values())
    return list(zip(*columns, strict=True))


@cache
def as_dtype(dtype: DType) -> torch.dtype | None:
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    name = dtype if isinstance(dtype, str) and dtype in _DTYPES else np.dtype(dtype).name
    if name not in _DTYPES:
        raise UnsupportedError(f"no BLAS routine takes {name}; torch has no such type")
    return _DTYPES[name]  # type: ignore[no-any-return]


def operand(name: str, value: object, *, rank: int, written: bool = False) -> Strided:
    """A view of the memory of `value`, which must have at least `rank` axes."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_nested:
            raise TypeError(f"{name} must be a dense tensor")
        if not is_observed():  # a transform's tensors have no storage to show
            require_memory(f"operand {name}", value)
        if written:
            _check_writable(name, value)
        result = Strided(value)
    elif isinstance(value, np.ndarray):
        if isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array, and BLAS would ignore its mask")
        if not value.dtype.isnative:
            raise ValueError(f"{name} is not in this machine's byte order")
        if written and not value.flags.writeable:
            raise ValueError(f"{name} is written, but the array is read-only")
        result = from_numpy(value)
    else:
        raise TypeError(f"{name} must be a tensor or a NumPy array, not {type(value).__name__}")
    if value.ndim < rank:
        kind = "a vector" if rank == 1 else "a matrix"
        raise ValueError(f"{name} has shape {list(value.shape)}; it must be {kind} or a batch")
    return result


def _check_writable(name: str, tensor: Tensor) -> None:
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{name} is written, but outside inference mode it is read-only")
    base = base_of(tensor)
    if base.requires_grad and base.is_leaf and torch.is_grad_enabled():
        raise ValueError(f"{name} is written, but it requires a gradient; use torch.no_grad()")


def from_numpy(array: NDArray[Any]) -> Strided:
    dtype = as_dtype(array.dtype)
    flips: tuple[int, ...] = ()
    if array.ndim and min(array.strides) < 0:
        flips = tuple(axis - array.ndim for axis, stride in enumerate(array.strides) if stride < 0)
        array = np.flip(array, flips)
    if dtype == torch.bfloat16:
        array = array.view(np.int16)
    if not array.flags.writeable:  # torch would warn that it might write to it; we will not
        interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    tensor = torch.from_numpy(array)
    return Strided(tensor.view(dtype) if dtype == torch.bfloat16 else tensor, flips)


def reversed_if(reverse: bool, x: Strided) -> Strided:
    return Strided(x.tensor, tuple({*x.flips} ^ {-1})) if reverse else x


def like(model: object, result: Tensor) -> Any:
    """`result` as NumPy's if `model` is, without a copy. With no axes, that is a NumPy scalar."""
    if not isinstance(model, (np.ndarray, np.generic)) or result.requires_grad:
        return result
    if result.dtype == torch.bfloat16:
        return result.view(torch.int16).numpy().view(model.dtype)[()]
    return result.numpy()[()]


def scalar(name: str, value: object) -> tuple[Given, complex]:
    """Its type and its value. NumPy's float64, complex128 and integers count as Python numbers."""
    if type(value) is int and -(2**31) <= value < 2**31:
        return int, value
    if isinstance(value, complex):
        return complex, complex(value)
    if isinstance(value, (float, int, np.integer)):
        number = float(value)
        return int if number.is_integer() and -(2**31) <= number < 2**31 else float, number
    if not isinstance(value, Tensor | np.ndarray | np.generic):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    held = operand(name, value if isinstance(value, Tensor) else np.asarray(value), rank=0).tensor
    if held.numel() != 1:
        raise ValueError(f"{name} has shape {list(held.shape)}; a batch shares one number")
    if held.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, which scalars do not get; detach it")
    return held.dtype, held.item()


def rounded(number: complex, slot: torch.dtype, compute: torch.dtype) -> complex:
    """The scalar of a slot, for kernels. They round it themselves, but never to a half."""
    if compute in HALVES:
        return torch.tensor(number, dtype=compute, device="cpu").item()
    if slot.is_complex:
        return complex(number)
    return number if slot.is_floating_point else int(number.real)


def shared_types(names: Sequence[str], batch: Sequence[Sequence[Strided]]) -> list[torch.dtype]:
    """The type of each operand, on which all instances must agree."""
    first = [each.tensor.dtype for each in batch[0]]
    for index, operands in enumerate(batch[1:], start=1):
        for name, each, dtype in zip(names, operands, first, strict=False):
            if each.tensor.dtype != dtype:
                raise UnsupportedError(
                    f"a batch has one type, but {name}[0] is {dtype_name(dtype)} "
                    f"and {name}[{index}] is {dtype_name(each.tensor.dtype)}"
                )
    return first


def vector_batch(
    arguments: Sequence[Sequence[object]], *, written: str = "", reverse: bool = False
) -> list[list[Strided]]:
    """The operands x, or x and y, of each instance of a level 1 routine."""
    batch = []
    for values in arguments:
        x, *others = (
            operand(name, value, rank=1, written=name in written)
            for name, value in zip("xy", values, strict=False)
        )
        for y in others:
            if x.tensor.shape != y.tensor.shape:
                raise ValueError(
                    "x and y must have the same length and batch axes, but their shapes are "
                    f"{list(x.tensor.shape)} and {list(y.tensor.shape)}"
                )
        batch.append([reversed_if(reverse, x), *others])
    return batch
