"""Telling tensors that a kernel may read from those that must go through torch's dispatcher."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import Parameter

from bitlathe.compat.torch import (
    empty_strided_cpu,
    has_dispatch_mode,
    is_forward_ad_active,
    is_func_grad_active,
    is_func_transform_active,
    is_jit_tracing,
)

PLAIN_CLASSES = (Tensor, Parameter)


def has_address(tensor: Tensor) -> bool:
    """Without memory (meta, or freed by a sharding library), an address is only the offset."""
    return tensor.data_ptr() != tensor.storage_offset() * tensor.itemsize


def is_plain(tensor: Tensor, order: torch.memory_format | None = None) -> bool:
    """Whether the tensor's values lie at its address, contiguous or else in `order`."""
    if type(tensor) not in PLAIN_CLASSES:
        return False
    try:
        return (
            has_address(tensor)
            and (
                tensor.is_contiguous() or bool(order and tensor.is_contiguous(memory_format=order))
            )
            and not (tensor.is_neg() or tensor.is_nested)
        )
    except RuntimeError:  # sparse and functorch tensors have no address
        return False


def is_observed() -> bool:
    """Whether a tracer or a transform needs to see every operator."""
    return bool(
        has_dispatch_mode()
        or is_jit_tracing()
        or is_func_transform_active()
        or is_forward_ad_active()
    )


def is_transformed() -> bool:
    """Whether derivatives are being taken by `torch.func` or in forward mode."""
    return is_func_grad_active() or is_forward_ad_active()


def require_memory(name: str, tensor: Tensor) -> None:
    """Sharding libraries free the storage of a tensor and keep its shape."""
    needed = tensor.storage_offset() + 1
    needed += sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    if tensor.numel() and tensor.untyped_storage().nbytes() < needed * tensor.itemsize:
        raise ValueError(f"the {name} has no memory: its storage was freed")


def readable(
    name: str, tensor: Tensor, order: torch.memory_format = torch.contiguous_format
) -> Tensor:
    """`tensor` as a kernel can read it. For operators' implementations, below the dispatcher."""
    require_memory(name, tensor)
    return tensor.resolve_neg().contiguous(memory_format=order)


def allocator(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """For the results of calls that no tracer sees. On a CPU it skips torch's dispatcher."""
    if device.type == "cpu" and all(shape):
        return partial(empty_strided_cpu, tuple(shape), tuple(strides), dtype)
    return partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


def dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def autocast(x: Tensor) -> Tensor:
    device = x.device.type
    if x.is_meta or not x.is_floating_point() or x.dtype == torch.float64:
        return x
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"the {name} must be a tensor, not {type(value).__name__}")


def require_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"the {name} is on {tensor.device} and the weight is on {device}")
