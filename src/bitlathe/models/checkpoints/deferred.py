"""A tensor that is still in its file, and remembers what has been done to it.

A library's loader renames, casts, merges and ties these as it would any others. The model that
comes out takes no memory, and each of its weights can be read later, in parts and in any order.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe.compat.torch import (
    NO_TORCH_FUNCTION,
    TO_COPY,
    tree_leaves,
    tree_map,
    tree_map_only,
    wrapper_subclass,
)
from bitlathe.models.checkpoints.tensor_files import Stored

aten = torch.ops.aten

ALL = slice(None)
BLOCK = 1 << 23  # elements to read at once


@dataclass(frozen=True)
class _Reader:
    read: Callable[[slice], Tensor]  # these entries of the first axis, in memory of their own
    in_parts: bool  # whether a few of them cost less than all


@dataclass
class _Storage:
    """Shared by a tensor and its views. From the first write on, their values stay in memory."""

    written: bool = False


class Deferred(Tensor):
    _reader: _Reader
    _storage: _Storage
    _held: Callable[[], Tensor]  # the memory that writes go to

    def __new__(cls, like: Tensor, reader: _Reader) -> "Deferred":
        return wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=torch.device("cpu")
        )

    def __init__(self, like: Tensor, reader: _Reader) -> None:
        self._reader, self._storage = reader, _Storage()
        self._held = cache(lambda: reader.read(ALL))

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if not isinstance(values, Deferred):
            kept = values.detach()
            values = Deferred(kept, _Reader(lambda rows: _take(kept, rows).clone(), in_parts=True))
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        self._reader, self._storage, self._held = values._reader, values._storage, values._held

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({list(self.shape)}, {self.dtype})"

    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is aten.equal.default and args[0].shape == args[1].shape:  # a check of tied weights
            return all(map(torch.equal, *map(blocks, args)))
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if func._schema.is_mutable:
            target = kwargs.get("out", args[0])
            for tensor in tree_leaves(target):
                if isinstance(tensor, Deferred):
                    tensor._storage.written = True
        elif all(map(_is_in_file, operands)) and (result := _later(func, args, kwargs)) is not None:
            return result
        return _run(func, *tree_map_only(Deferred, read, (args, kwargs)))


def defer(stored: Stored) -> Tensor:
    """Vectors are read at once: they are small, and loaders do most of their tricks on them."""
    if len(stored.shape) < 2:
        return stored.mapped().clone()
    like = torch.empty(stored.shape, dtype=stored.dtype, device="meta")
    return Deferred(like, _Reader(lambda rows: stored.mapped()[rows].clone(), in_parts=True))


def read(tensor: Tensor, rows: slice = ALL) -> Tensor:
    """These entries of the first axis of any tensor, as an ordinary one."""
    if not isinstance(tensor, Deferred):
        return _take(tensor.detach(), rows)
    return _take(tensor._held(), rows) if tensor._storage.written else tensor._reader.read(rows)


def read_rest(model: nn.Module) -> None:
    """Give the model an ordinary tensor for each that is still deferred. Ties stay."""
    values: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, tensor in (module._parameters | module._buffers).items():
            if isinstance(tensor, Deferred):
                if tensor not in values:
                    value, is_buffer = read(tensor), name in module._buffers
                    values[tensor] = value if is_buffer else nn.Parameter(value, False)
                setattr(module, name, values[tensor])


def sliceable(tensor: Tensor) -> Tensor:
    """The tensor, read now if each part of it would cost as much as the whole."""
    return tensor if isinstance(tensor, Deferred) and tensor._reader.in_parts else read(tensor)


def blocks(tensor: Tensor) -> Iterator[Tensor]:
    tensor = sliceable(tensor)
    if tensor.numel() <= BLOCK:
        yield read(tensor)
        return
    step = max(1, BLOCK * len(tensor) // tensor.numel())
    for start in range(0, len(tensor), step):
        yield read(tensor, slice(start, start + step))


def _take(tensor: Tensor, rows: slice) -> Tensor:
    return tensor if rows == ALL else tensor[rows]  # a scalar has no rows


def _is_in_file(tensor: Tensor) -> bool:
    return isinstance(tensor, Deferred) and not tensor._storage.written


def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


def _later(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The operator's results, deferred; None if it has to run now."""
    device = torch.device(kwargs.get("device") or "cpu")
    if torch.Tag.nondeterministic_seeded in func.tags or device.type != "cpu":
        return None
    placed = kwargs | {"device": "meta"} if "device" in kwargs else kwargs
    try:
        on_meta = _run(func, *tree_map_only(Deferred, _like, (args, placed)))
    except (NotImplementedError, RuntimeError):  # it needs the values, or is to raise on them
        return None
    likes = tree_leaves(on_meta)
    if not all(isinstance(like, Tensor) for like in likes):
        return None

    def result(index: int) -> Tensor:
        deferred = Deferred(likes[index], _reader_of(func, args, kwargs, index))
        if func.is_view:
            base = args[0]._held
            deferred._storage = args[0]._storage
            deferred._held = lambda: tree_leaves(func(base(), *args[1:], **kwargs))[index]
        return deferred

    results = map(result, range(len(likes)))
    return tree_map(lambda _: next(results), on_meta)


def _like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


# For operators that leave the first axis alone: given the arguments, the axes that they work along.
_AXES: dict[object, Callable[..., tuple[int, ...]]] = {
    TO_COPY: lambda _: (),
    aten.alias.default: lambda _: (),
    aten.clone.default: lambda _: (),
    aten.detach.default: lambda _: (),
    aten.cat.default: lambda _, axis=0: (axis,),
    aten.transpose.int: lambda _, *axes: axes,
}


def _reader_of(func: Any, args: Any, kwargs: dict[str, Any], index: int) -> _Reader:
    """It holds the operands' readers, so that later writes to the operands do not reach it."""
    call = tree_map_only(Deferred, lambda tensor: tensor._reader, (args, kwargs))
    rank = tree_leaves(args)[0].dim()

    def run_on(rows: slice) -> Tensor:
        values = tree_map(lambda leaf: leaf.read(rows) if isinstance(leaf, _Reader) else leaf, call)
        result: Tensor = tree_leaves(_run(func, *values))[index]
        return result

    if func is aten.stack.default and args[1:] in ((), (0,)):  # experts, stored one by one
        parts = call[0][0]
        return _Reader(lambda rows: torch.stack([part.read(ALL) for part in parts[rows]]), True)
    if func in _AXES and all(axis % rank for axis in _AXES[func](*args)):
        readers = (leaf for leaf in tree_leaves(call) if isinstance(leaf, _Reader))
        return _Reader(run_on, all(reader.in_parts for reader in readers))
    return _Reader(lambda rows: _take(run_on(ALL), rows), in_parts=False)
