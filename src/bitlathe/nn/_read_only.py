"""Refusing writes to a quantized weight, and to the decoded tensors that stand for its views."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from bitlathe.compat.torch import NO_TORCH_FUNCTION, tree_leaves, tree_map_only, wrapper_subclass


def refuse_write(*_: object) -> NoReturn:
    raise RuntimeError(
        "a quantized weight is read-only; call bitlathe.dequantize(model) before changing it, "
        "or bitlathe.merge_adapters(model) to merge a LoRA"
    )


def run_decoded(func: Any, args: Any, kwargs: dict[str, Any], kinds: tuple[Any, ...]) -> Any:
    """Run an aten operator on the float values of its arguments of these kinds."""
    for position, formal in enumerate(func._schema.arguments):
        if formal.alias_info is not None and formal.alias_info.is_write:
            actual = args[position] if position < len(args) else kwargs.get(formal.name)
            if any(isinstance(leaf, kinds) for leaf in tree_leaves(actual)):
                refuse_write()

    def decode(tensor: Tensor) -> Tensor:
        values = tensor.dequantize()
        return values.contiguous() if func.is_view and tensor.is_contiguous() else values

    views_ours = func.is_view and isinstance(args[0], kinds)
    args, kwargs = tree_map_only(kinds, decode, (args, kwargs))
    result = func(*args, **kwargs)
    return tree_map_only(Tensor, read_only, result) if views_ours else result


def read_only(values: Tensor) -> Tensor:
    """A write to a plain copy would be lost without a word. Traced values are left as they are."""
    return ReadOnly(values) if type(values) is Tensor else values


def _on_values(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.dequantize(), name)(*args, **kwargs)


# Methods that read a tensor's memory without an operator.
READERS = {name: _on_values(name) for name in ("numpy", "tolist", "__array__", "__dlpack__")}


class ReadOnly(Tensor):
    """Decoded values in place of a view of a quantized weight."""

    _decoded: Tensor

    def __new__(cls, values: Tensor) -> "ReadOnly":
        with torch.inference_mode(False):
            return wrapper_subclass(
                cls,
                values.shape,
                values.stride(),
                values.storage_offset(),
                dtype=values.dtype,
                device=values.device,
            )

    def __init__(self, values: Tensor) -> None:
        self._decoded = values

    def dequantize(self) -> Tensor:
        return self._decoded

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._decoded)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._decoded.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._decoded.clone()

    numpy, tolist, __array__, __dlpack__ = READERS.values()
    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(kind is not cls for kind in types):
            return NotImplemented
        return run_decoded(func, args, kwargs or {}, (cls,))
