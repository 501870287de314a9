"""Narrow codes have few combinations: compute each once, then look every element up.

The table comes from the ordinary kernel, so both give the same bits.
"""

import struct
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from bitlathe.formats.qtypes import CodeType, Grid
from bitlathe.jit.builder import Builder
from bitlathe.jit.targets import Target
from bitlathe.jit.types import I8, I64, U8, U16
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.elementwise import kernel
from bitlathe.kernels.cpu.elementwise.bodies import CHUNK, INPUTS, block_lanes, each_block
from bitlathe.kernels.cpu.elementwise.storage import lane_type
from bitlathe.kernels.problems.elementwise import (
    ElementwiseCall,
    ElementwiseProblem,
    Grids,
    Layout,
    Shape,
)

_SHUFFLED = 16  # entries that `look_up_bytes` takes
_BATCH, _UNROLLED = 256, 8  # indices made at once, and loads in a turn of the loop


def index_bits(problem: ElementwiseProblem) -> int:
    """An entry's index is the bits of its operands, with the first operand's on top."""
    assert isinstance(problem.input, CodeType)
    return problem.input.bits * problem.operands


def _index(problem: ElementwiseProblem, operands: Sequence[Value]) -> Value:
    bits, type = index_bits(problem) // len(operands), U8 if index_bits(problem) <= 8 else U16
    index, *others = ((codes.view(U8) & (1 << bits) - 1).to(type) for codes in operands)
    for field in others:
        index = index << bits | field
    return index


def _table_address(v: Builder, problem: ElementwiseProblem) -> Pointer:
    return v.pointer(CHUNK.pointer(v, "settings", I64).load(), lane_type(problem.output))


def generate_shuffles(problem: ElementwiseProblem, v: Builder) -> None:
    """Up to 256 bytes: look in each part of the table, and let the high bits pick among them."""
    table = _table_address(v, problem)

    def look_up(index: Value, first: int, entries: int) -> Value:
        if entries == _SHUFFLED:
            part = (table + first).load(_SHUFFLED).view(U8)
            return v.primitive("look_up_bytes", part, index & _SHUFFLED - 1).view(table.type)
        half = entries // 2
        low, high = look_up(index, first, half), look_up(index, first + half, half)
        return v.select((index * (128 // half)).view(I8) < 0, high, low)

    each_block(v, problem, lambda *x: look_up(_index(problem, x), 0, 1 << index_bits(problem)))


def generate_loads(problem: ElementwiseProblem, v: Builder) -> None:
    """A load for each element. Passing indices and results through memory beats moving lanes."""
    table, lanes = _table_address(v, problem), block_lanes(v)
    out, count = CHUNK.pointer(v, "out", table.type), CHUNK.integer(v, "count")
    inputs = [CHUNK.pointer(v, name, U8) for name in INPUTS[: problem.operands]]
    indices = v.stack(U16, _BATCH)
    with v.loop(0, count, _BATCH) as first:
        length = v.minimum(count - first, _BATCH)
        with v.loop(0, length, lanes) as i:
            operands = [(x + first + i).load(lanes) for x in inputs]
            (indices + i).store(_index(problem, operands).to(U16))
        with v.loop(0, length, _UNROLLED) as i:
            for lane in range(_UNROLLED):
                (out + first + i + lane).store((table + (indices + i + lane).load()).load())


@lru_cache(maxsize=64)
def _table(target: Target, problem: ElementwiseProblem, *grids: Grid) -> Tensor:
    """Unpacked codes."""
    type, out = grids[0].codes, grids[-1].codes
    patterns = torch.arange(1 << type.bits, device="cpu")
    every_code = torch.where(patterns > type.highest, patterns - len(patterns), patterns)
    shape = (len(patterns),) * problem.operands
    layouts = [  # each operand runs through the codes along an axis of its own
        Layout(shape, tuple(int(axis == own) for axis in range(len(shape))))
        for own in range(len(shape))
    ]
    inputs = [type.pack(every_code.to(type.dtype))] * problem.operands
    stored = torch.empty(out.stored_shape(shape), dtype=out.stored_dtype, device="cpu")
    kernel.prepare(target, problem, layouts, shape)(inputs, stored, grids)
    return out.unpack(stored, shape)


def prepare(
    body: kernel.Body,
    target: Target,
    problem: ElementwiseProblem,
    layouts: Sequence[Layout],
    shape: Shape,
) -> ElementwiseCall:
    launch = kernel.launcher(target, body, problem, layouts, shape)
    any_size = replace(problem, size=1)

    def call(inputs: Sequence[Tensor], out: Tensor, grids: Grids) -> None:
        table = _table(target, any_size, *grids)
        launch(inputs, out, struct.pack("q", table.data_ptr()))

    return call
