"""Buffers, and tensors as strided views of them. Reshaping and slicing are no operations here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from bitlathe.graph.sizes import Size, product, quotient, size_of


@dataclass(eq=False)
class Buffer:
    """Memory that is written once and then only read, unless it `is_mutated`."""

    dtype: torch.dtype
    elements: Size
    argument: int | None = None  # which argument of the graph it is
    is_packed: bool = False  # the bytes within that argument, which is a quantized weight
    constant: Tensor | None = None
    is_mutated: bool = False

    @property
    def is_given(self) -> bool:
        return self.argument is not None or self.constant is not None


COUNTER = Buffer(torch.int64, 0)  # imaginary: each element holds its own position


@dataclass(frozen=True)
class View:
    buffer: Buffer
    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0
    is_base: bool = False  # a gather adds its offsets to these places, so it may read any element

    @classmethod
    def new(cls, dtype: torch.dtype, shape: Sequence[Size]) -> View:
        strides = tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(Buffer(dtype, product(shape)), dtype, tuple(shape), strides)

    @classmethod
    def counting(cls, start: Size, shape: Sequence[Size], strides: Sequence[Size]) -> View:
        return cls(COUNTER, torch.int64, tuple(shape), tuple(strides), start)

    def base(self, shape: Sequence[Size], strides: Sequence[Size]) -> View:
        return replace(self, shape=tuple(shape), strides=tuple(strides), is_base=True)

    @cached_property
    def elements(self) -> Size:
        return product(self.shape)

    def arranged(self, axes: Sequence[int]) -> View:
        """Only these axes, in this order."""
        shape, strides = (tuple(sizes[n] for n in axes) for sizes in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def expanded(self, shape: Sequence[Size]) -> View:
        """Broadcast to `shape`."""
        own = (0 if n == 1 else step for n, step in zip(self.shape, self.strides, strict=True))
        return replace(
            self, shape=tuple(shape), strides=(*[0] * (len(shape) - len(self.shape)), *own)
        )

    def narrowed(self, axis: int, start: Size, length: Size) -> View:
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return replace(self, shape=shape, offset=size_of(self.offset + start * self.strides[axis]))

    def inserted(self, axis: int, size: Size, stride: Size = 0) -> View:
        shape = (*self.shape[:axis], size, *self.shape[axis:])
        return replace(
            self, shape=shape, strides=(*self.strides[:axis], stride, *self.strides[axis:])
        )

    def split(self, axis: int, inner: Size) -> View:
        outer, stride = quotient(self.shape[axis], inner), product((self.strides[axis], inner))
        return self.narrowed(axis, 0, inner).inserted(axis, outer, stride)

    def can_merge(self, axis: int) -> bool:
        """Whether this axis and the next can be one."""
        return bool(self.strides[axis] == product((self.strides[axis + 1], self.shape[axis + 1])))

    def merged(self, axis: int) -> View:
        whole = self.narrowed(axis + 1, 0, product(self.shape[axis : axis + 2]))
        return whole.arranged([n for n in range(len(self.shape)) if n != axis])

    @cached_property
    def order(self) -> list[int] | None:
        """The axes that move, innermost first. None unless they visit the whole buffer once."""
        left = [n for n, size in enumerate(self.shape) if size != 1 and self.strides[n] != 0]
        order: list[int] = []
        covered: Size = 1
        while left:
            axis = next((n for n in left if self.strides[n] == covered), None)
            if axis is None:
                return None
            left.remove(axis)
            order.append(axis)
            covered = product((covered, self.shape[axis]))
        whole = covered == self.buffer.elements and self.dtype == self.buffer.dtype
        return order if whole and self.offset == 0 and not self.is_base else None

    @property
    def repeated_axes(self) -> list[int]:
        return [n for n, size in enumerate(self.shape) if size != 1 and self.strides[n] == 0]

    @property
    def is_whole(self) -> bool:
        return self.order is not None and not self.repeated_axes


FAULT = View.new(torch.int64, (3,))  # where a loop notes an index that is out of range


@dataclass(frozen=True)
class Split:
    """The reader's axis spans several of the writer's, and has to be cut at this size first."""

    axis: int
    inner: Size


def correspondence(written: View, read: View) -> Callable[[View], View] | Split | None:
    """For two views of one buffer: how to carry any view from the writer's axes to the reader's."""
    if written.order is None or read.order is None or written.dtype != read.dtype:
        return None
    sources: dict[int, tuple[int, Size]] = {}  # reader's axis: the writer's, and the step along it
    remaining, done = list(written.order), 1
    for axis in read.order:
        size, left = read.shape[axis], quotient(written.shape[remaining[0]], done)
        if left is None:
            return None
        if quotient(left, size) is None:
            return None if quotient(size, left) is None else Split(axis, left)
        sources[axis] = remaining[0], done
        done = product((done, size))
        if size == left:
            remaining, done = remaining[1:], 1

    def carry(view: View) -> View:
        strides = [0] * len(read.shape)
        for axis, (source, step) in sources.items():
            strides[axis] = product((view.strides[source], step))
        return replace(view, shape=read.shape, strides=tuple(strides))

    return carry
