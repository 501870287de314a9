"""The arguments of one call, sorted into what a graph depends on and what it can leave open."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from bitlathe.graph.specs import Flattener, ForeignError, Spec
from bitlathe.kernels.axes import contiguous_strides

POSITIONS = 2  # the axis along which a cache of keys or values grows


class Inputs:
    """Calls of one `kind` differ only in their `sizes`: objects' counts and tensors' axes."""

    def __init__(self, spec: Spec, flattener: Flattener) -> None:
        self.spec, self.leaves, self.holders = spec, flattener.leaves, flattener.holders
        self.tensors: list[Tensor] = []  # dense, each with its axes in one of the `orders`
        self.orders: list[tuple[int, ...]] = []
        self.sizes: list[int] = []
        for leaf in self.leaves:
            if isinstance(leaf, int):
                self.sizes.append(leaf)
                continue
            order = _unusual_order(leaf.shape, leaf.stride())
            self.tensors.append(leaf if order else leaf.contiguous())
            self.orders.append(order or tuple(range(leaf.dim())))
            self.sizes += leaf.shape
        self.has_copies = not {*map(id, self.tensors)} <= {*map(id, self.leaves)}
        dtypes = (tensor.dtype for tensor in self.tensors)
        self.kind = spec, *self.orders, *dtypes, torch.get_default_dtype()

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Inputs | None":
        """None if they hold a foreign object, or a tensor that a kernel cannot read."""
        flattener = Flattener(with_integers=True)
        try:
            spec = flattener.spec_of((args, kwargs))
        except ForeignError:
            return None
        return cls(spec, flattener) if all(map(_is_plain, flattener.leaves)) else None

    def axes(self) -> Iterator[tuple[Any, int]]:
        """The leaf and the axis of each size. An integer may count a cache's positions."""
        for leaf in self.leaves:
            axes = [POSITIONS] if isinstance(leaf, int) else range(leaf.dim())
            yield from ((leaf, axis) for axis in axes)

    def resized(self, sizes: Iterator[Any]) -> list[Any]:
        """New leaves like these, but of other sizes."""
        orders = iter(self.orders)
        return [
            next(sizes)
            if isinstance(x, int)
            else torch.empty_permuted([*islice(sizes, x.dim())], next(orders), dtype=x.dtype)
            for x in self.leaves
        ]

    def lengths(self, *, generates: bool) -> set[int]:
        """The places in `sizes` of batches and numbers of tokens, which are sure to vary."""
        cached = {x.size(POSITIONS) for x in self.tensors if x.dim() == 4}

        def is_length(leaf: Any, axis: int) -> bool:
            if isinstance(leaf, int):
                return generates and leaf in cached
            return not leaf.is_floating_point() or (generates and axis in (0, leaf.dim() - 2))

        return {place for place, pair in enumerate(self.axes()) if is_length(*pair)}


def _is_plain(x: Any) -> bool:
    if type(x) is not Tensor:
        return type(x) is int
    return x.is_cpu and not (x.is_neg() or x.is_conj())


@lru_cache(maxsize=256)
def _unusual_order(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...] | None:
    """The axes, outermost first, of a tensor that is dense but not contiguous."""
    moving = sorted((n for n, size in enumerate(shape) if size != 1), key=lambda n: -strides[n])
    dense = contiguous_strides([shape[axis] for axis in moving])
    if moving == sorted(moving) or dense != tuple(strides[axis] for axis in moving):
        return None
    return (*(axis for axis, size in enumerate(shape) if size == 1), *moving)
