"""What level 1 kernels share: real and complex arithmetic, and the walk along strided vectors.

A vector is cut into *chunks*, which threads claim, and a chunk into *blocks* of a few registers.
Arithmetic only ever sees whole, contiguous blocks: strided elements and tails go through a buffer
on the stack. So neither strides nor threads change a bit of the result.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.launch import Program, team_size
from bitlathe.jit.scratch import scratch
from bitlathe.jit.sizes import CACHE_LINE, ceil_div
from bitlathe.jit.types import F64, TYPE_OF, Type
from bitlathe.jit.values import Index, Pointer, Value
from bitlathe.kernels.cpu.blas.batches import launches
from bitlathe.kernels.problems.blas import BlasCall, Strided

CHUNK = 4096  # elements
_RUN = 512  # elements that go through the stack at a time
_REGISTERS = 4  # in a block: enough independent sums to hide the latency of one
_PREFETCH = 2048  # bytes ahead
_WORTH_SHARING = 1 << 16  # elements

# `z` is a reduction's result or the parameters of rotm. Then come the scalars, as pairs of F64.
_FIELDS = ("_batch", "_stride", "_conjugate")
ARGUMENTS = Arguments(
    *"xyz", "scratch", "instances", "length", *(name + field for name in "xyz" for field in _FIELDS)
)

Number = tuple[Value, ...]  # (real,) or (real, imaginary)


def product(a: Number, b: Number, plus: Number = ()) -> Number:
    """`a * b + plus`. A real factor never meets a zero imaginary part, so infinities survive."""
    parts = dict(enumerate(plus))
    for i, left in enumerate(a):
        for j, right in enumerate(b):
            part, factor = (i + j) % 2, -left if i + j == 2 else left
            if part in parts:
                parts[part] = left.builder.multiply_add(factor, right, parts[part])
            else:
                parts[part] = factor * right
    return tuple(parts.values())


def conjugate(a: Number) -> Number:
    return (a[0], *(-part for part in a[1:]))


def part_count(dtype: torch.dtype) -> int:
    return 2 if dtype.is_complex else 1


def part_type(dtype: torch.dtype) -> Type:
    return TYPE_OF[dtype.to_real()]


def scalar(v: Builder, index: int, dtype: torch.dtype, working: Type) -> Number:
    pair = (v.arguments + len(ARGUMENTS.names)).view(F64) + 2 * index
    return tuple((pair + part).load().to(working) for part in range(part_count(dtype)))


class Vector:
    """One instance of the operand `name`, whose parts are read and written as `working`."""

    def __init__(
        self, v: Builder, name: str, dtype: torch.dtype, working: Type, instance: Value
    ) -> None:
        self.v, self.working, self.parts = v, working, part_count(dtype)
        batch, self.stride, conjugated = (ARGUMENTS.integer(v, name + f) for f in _FIELDS)
        self._first = ARGUMENTS.pointer(v, name, part_type(dtype)) + instance * batch * self.parts
        self._conjugated = conjugated.differs(0)

    @property
    def block_length(self) -> int:
        return _REGISTERS * self.v.lanes(self.working) // self.parts

    def at(self, position: Index) -> Pointer:
        return self._first + self.stride * position * self.parts

    def element(self, position: Index) -> "VectorBlock":
        return VectorBlock(self, self.at(position), 1)

    def as_viewed(self, number: Number) -> Number:
        """Between what memory holds and what a conjugate view shows, either way."""
        return (number[0], *(self.v.select(self._conjugated, -part, part) for part in number[1:]))


@dataclass(frozen=True)
class VectorBlock:
    vector: Vector
    start: Pointer
    length: int

    def load(self) -> Number:
        parts = self.vector.parts
        mixed = self.start.load(parts * self.length).to(self.vector.working)
        each = (mixed.shuffle(range(part, mixed.lanes, parts)) for part in range(parts))
        return self.vector.as_viewed(tuple(each))

    def store(self, number: Number) -> None:
        joined = self.vector.v.join(self.vector.as_viewed(number))
        lanes = range(self.length)
        order = [lane + part * self.length for lane in lanes for part in range(len(number))]
        self.start.store(joined.shuffle(order).to(self.start.type))


@dataclass(frozen=True)
class Chunk:
    """Elements `first` to `stop` of one instance; `index` counts through all instances."""

    v: Builder
    index: Value
    instance: Value
    first: Value
    stop: Value

    @contextmanager
    def blocks(
        self, vectors: Sequence[Vector], *, written: Sequence[Vector] = (), padding: float = 0.0
    ) -> Iterator[tuple[Value, list[VectorBlock]]]:
        """Loop over the blocks of `vectors` in step, with the position of each in the chunk."""
        v, length = self.v, vectors[0].block_length
        done = v.variable(self.first)
        with v.repeat(lambda: done.value < self.stop):
            first = done.value
            left = v.minimum(self.stop - first, _RUN)
            count = v.select(left < length, left, left & -length)
            runs = [_Run(vector, first, count, padding) for vector in vectors]
            with v.loop(0, count, length) as within:
                yield first - self.first + within, [run.block(within) for run in runs]
            for run in runs:
                if run.vector in written:
                    run.write_back()
            done.value = first + count


class _Run:
    """`count` elements of a vector, made contiguous: whole blocks, or a tail that gets padded."""

    def __init__(self, vector: Vector, first: Value, count: Value, padding: float) -> None:
        v, home = vector.v, vector.at(first)
        self.vector, self._first, self._count = vector, first, count
        self._buffer = v.stack(home.type, _RUN * vector.parts)
        self._staged = vector.stride.differs(1) | (count < vector.block_length)
        with v.when(self._staged):
            filler = v.constant(padding, F64, vector.block_length * vector.parts)
            self._buffer.store(filler.to(home.type))
            with v.loop(count) as i:
                (self._buffer + i * vector.parts).store(vector.at(first + i).load(vector.parts))
        self._start = v.pointer(
            v.select(self._staged, self._buffer.address, home.address), home.type
        )

    def block(self, within: Value) -> VectorBlock:
        vector, size = self.vector, self._start.type.size
        start = self._start + within * vector.parts
        for offset in range(0, vector.block_length * vector.parts * size, CACHE_LINE):
            (start + (_PREFETCH + offset) // size).prefetch()
        return VectorBlock(vector, start, vector.block_length)

    def write_back(self) -> None:
        vector = self.vector
        with vector.v.when(self._staged), vector.v.loop(self._count) as i:
            vector.at(self._first + i).store((self._buffer + i * vector.parts).load(vector.parts))


def chunks_per_instance(v: Builder) -> Value:
    return ceil_div(ARGUMENTS.integer(v, "length"), CHUNK)


@contextmanager
def claim_chunks(v: Builder) -> Iterator[Chunk]:
    length, each = ARGUMENTS.integer(v, "length"), chunks_per_instance(v)
    shortest = v.index(_WORTH_SHARING // 4) // v.maximum(v.minimum(length, CHUNK), 1)
    with v.claim(ARGUMENTS.integer(v, "instances") * each, at_least=shortest) as index:
        first = index % each * CHUNK
        yield Chunk(v, index, index // each, first, v.minimum(first + CHUNK, length))


def bind(program: Program, operands: Sequence[Strided], scratch_bytes: int = 0) -> BlasCall:
    """The first two operands are x and y, and the last is z; a routine ignores those it lacks."""
    length, picks = operands[0].tensor.shape[-1], (0, min(1, len(operands) - 1), -1)
    prepared = []
    for instances, places in launches(operands, rank=1):
        fields = [field for i in picks for field in (*places[i][1:], operands[i].tensor.is_conj())]
        threads = team_size() if instances * length >= _WORTH_SHARING else 1
        prepared.append(([(i, places[i][0]) for i in picks], (instances, length, *fields), threads))

    def call(tensors: Sequence[Tensor], scalars: Sequence[complex]) -> None:
        _, memory, _owner = scratch(scratch_bytes)
        pairs = b"".join([struct.pack("2d", number.real, number.imag) for number in scalars])
        for offsets, fields, threads in prepared:
            addresses = [tensors[i].data_ptr() + offset for i, offset in offsets]
            program(ARGUMENTS.pack(*addresses, memory, *fields) + pairs, threads)

    return call
