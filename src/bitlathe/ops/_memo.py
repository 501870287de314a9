"""Keeping what a call prepared, for later calls on tensors that are laid out alike.

After a kernel has swept the caches, each attribute that Python reads from a tensor costs about a
microsecond. The guards of `torch.compile` compare all of them in one native call.
"""

from collections.abc import Callable, Hashable, Sequence
from operator import call
from typing import Any, Generic, TypeVar

from torch import Tensor

from bitlathe.compat.torch import layout_check
from bitlathe.dispatch import ISA_LIMIT
from bitlathe.ops._operands import PLAIN_CLASSES, has_address, is_observed

T = TypeVar("T")

_LAYOUTS_PER_KEY = 8


class Memo(Generic[T]):
    """Tensors are alike in class, dtype, device, shape, strides, `requires_grad` and lazy flags.

    It holds only tensors that a kernel may read, and recalls nothing under a tracer.
    """

    def __init__(self, most_keys: int = 1024) -> None:
        self._most_keys = most_keys
        self._kept: dict[Hashable, list[tuple[list[Callable[[Tensor], bool]], T]]] = {}

    def recall(self, options: Hashable, tensors: Sequence[Any]) -> T | None:
        for tensor in tensors:  # a guard aborts the process when it meets a nested tensor
            if type(tensor) not in PLAIN_CLASSES or tensor.is_nested:
                return None
        if is_observed():
            return None
        key = options, len(tensors), tensors[0].numel(), ISA_LIMIT.get()
        for guards, prepared in self._kept.get(key, ()):
            if all(map(call, guards, tensors)):
                return prepared if all(map(has_address, tensors)) else None
        return None

    def keep(self, options: Hashable, tensors: Sequence[Tensor], prepared: T) -> None:
        if is_observed() or not all(type(t) in PLAIN_CLASSES and has_address(t) for t in tensors):
            return
        if len(self._kept) >= self._most_keys:
            self.clear()
        key = options, len(tensors), tensors[0].numel(), ISA_LIMIT.get()
        kept = [([*map(layout_check, tensors)], prepared), *self._kept.get(key, ())]
        self._kept[key] = kept[:_LAYOUTS_PER_KEY]

    def clear(self) -> None:
        self._kept.clear()
