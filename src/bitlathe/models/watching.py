"""Seeing the rows that weights are multiplied by, whatever code does the multiplying.

Watching torch's operators rather than modules also covers attention, experts and recurrent cells.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitlathe.compat.torch import GROUPED_MM, TorchDispatchMode
from bitlathe.nn._weight import Arrangement
from bitlathe.ops._recurrent_operator import RECURRENT_OP, multiplied_rows

aten = torch.ops.aten
# The positions of the two factors among each product's arguments.
_PRODUCTS = {
    aten.mm.default: (0, 1),
    aten.bmm.default: (0, 1),
    GROUPED_MM: (0, 1),
    aten.addmm.default: (1, 2),
    aten.baddbmm.default: (1, 2),
}


@dataclass(eq=False)
class Watched:
    weight: Tensor
    arrangement: Arrangement
    # Takes the number of a matrix in the stack, and a way to get its rows `[count, columns]`.
    receive: Callable[[int, Callable[[], Tensor]], None]


class Watching(TorchDispatchMode):
    def __init__(self, weights: Iterable[Watched]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._matrices: dict[int, tuple[Watched, int, Tensor]] = {}  # by address
        self._kernels: dict[int, Watched] = {}
        for watched in weights:
            self._kernels[watched.weight.data_ptr()] = watched
            stored = watched.arrangement.to_stored(watched.weight.detach())
            if stored.untyped_storage() is watched.weight.untyped_storage():
                for index, matrix in enumerate(stored.reshape(-1, *stored.shape[-2:])):
                    self._matrices[matrix.data_ptr()] = watched, index, matrix

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _PRODUCTS:
            left, right = (args[position] for position in _PRODUCTS[func])
            ends = args[2] if func is GROUPED_MM and args[2:] else None
            if _is_dense(left) and _is_dense(right):
                for a, b in _pairs(left, right, ends):
                    self._note_product(a, b.T)
                    self._note_product(b.T, a)
        elif func is aten.convolution.default and _is_dense(args[1]):
            self._note_convolution(*args)
        elif func is RECURRENT_OP:
            for weight, rows in multiplied_rows(*args):
                self._note_product(rows, weight)
        return func(*args, **kwargs)

    def _note_product(self, rows: Tensor, weight: Tensor) -> None:
        if weight.data_ptr() not in self._matrices or not rows.numel():
            return
        watched, first, matrix = self._matrices[weight.data_ptr()]
        if (weight.shape[1], weight.stride(1)) == (matrix.shape[1], matrix.stride(1)):
            # One product may span several matrices of a stack, as query, key and value do.
            stack = range(math.prod(watched.arrangement.stored[:-2]))
            for index in stack[first : first + math.ceil(len(weight) / len(matrix))]:
                watched.receive(index, lambda: rows)

    def _note_convolution(self, x: Tensor, weight: Tensor, _: object, *geometry: Any) -> None:
        watched = self._kernels.get(weight.data_ptr())
        if watched is None or not x.numel():
            return
        *steps, transposed, _, _ = geometry
        arrangement, columns = watched.arrangement, weight[0].numel()
        if transposed:  # which taps meet an input depends on its place, so this gives only a range
            watched.receive(0, lambda: x.reshape(-1, 1))
        elif arrangement.stored == (len(weight), columns):
            places = torch.arange(weight.numel(), device=x.device).view(weight.shape)
            order = arrangement.to_stored(places)[0]
            for image in x.split(1):
                watched.receive(0, partial(_patches, image, weight.shape[2:], steps, order))


def _is_dense(value: Tensor) -> bool:
    plain = type(value) in (Tensor, torch.nn.Parameter)
    return plain and value.layout == torch.strided and not value.is_nested


def _pairs(left: Tensor, right: Tensor, ends: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
    """The plain matrix products that make up a batched or grouped one."""
    if left.dim() == right.dim() == 2:
        yield left, right
    elif left.dim() == right.dim():
        yield from zip(left, right, strict=True)
    elif right.dim() == 3 and ends is not None:
        yield from zip(left.tensor_split(ends.tolist()), right, strict=False)


def _patches(x: Tensor, kernel: torch.Size, steps: list[Any], order: Tensor) -> Tensor:
    """A row for each position and group, by convolving each channel with every single tap."""
    channels, taps = x.shape[1], kernel.numel()
    picks = torch.eye(taps, dtype=x.dtype, device=x.device).repeat(channels, 1).view(-1, 1, *kernel)
    spread: Tensor = aten.convolution(x, picks, None, *steps, False, [0] * len(kernel), channels)
    return spread.movedim(1, -1).reshape(-1, len(order))[:, order]
