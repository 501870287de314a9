"""The arithmetic of a kernel: a loop over whole blocks of dense, unpacked elements."""

from collections.abc import Callable

import torch

from bitlathe.formats.qtypes import CodeType
from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.sizes import CACHE_LINE, round_up
from bitlathe.jit.types import F32, I32, U8
from bitlathe.jit.values import Index, Pointer, Value
from bitlathe.kernels.cpu.elementwise import codes
from bitlathe.kernels.cpu.elementwise.functions import evaluate
from bitlathe.kernels.cpu.elementwise.storage import lane_type
from bitlathe.kernels.problems.elementwise import ElementwiseProblem

INPUTS = ("x", "y", "z")
# `settings` points to what this call tells its body, such as scales or a table's address.
CHUNK = Arguments("count", "settings", "out", *INPUTS)

_AHEAD_BYTES, _BYTES_PER_TURN = 2048, 2 * CACHE_LINE


def block_lanes(v: Builder) -> int:
    """A register of bytes. As floats they are four independent chains of arithmetic."""
    return v.lanes(U8)


def whole_blocks(v: Builder, count: Value) -> Value:
    """How many elements a body reads and writes when it is asked for `count`."""
    return round_up(count, block_lanes(v))


def each_block(v: Builder, problem: ElementwiseProblem, compute: Callable[..., Value]) -> None:
    out, lanes = CHUNK.pointer(v, "out", lane_type(problem.output)), block_lanes(v)
    inputs = [
        CHUNK.pointer(v, name, lane_type(problem.input)) for name in INPUTS[: problem.operands]
    ]
    count = CHUNK.integer(v, "count")

    def sweep(first: Index, stop: Value, turn: int, prefetched: list[Pointer]) -> None:
        with v.loop(first, stop, turn) as start:
            for stream in prefetched:
                for line in range(0, turn * stream.type.size, CACHE_LINE):
                    ((stream + start).view(U8) + (_AHEAD_BYTES + line)).prefetch()
            for i in (start + within for within in range(0, turn, lanes)):
                (out + i).store(compute(*((x + i).load(lanes) for x in inputs)))

    if problem.output != torch.bool:
        # Long arithmetic keeps the processor from reaching ahead for wide elements by itself.
        sweep(0, count, lanes, [x for x in (*inputs, out) if x.type.size > 1])
    elif inputs[0].type.size > 1:
        sweep(0, count, lanes, [])
    else:  # comparing bytes runs at the cache's own speed, where even the loop's count shows
        turns = count & -_BYTES_PER_TURN
        sweep(0, turns, _BYTES_PER_TURN, [*inputs, out])
        sweep(turns, count, lanes, [])


def _to_floats(values: Value) -> Value:
    return values.to(F32) if values.type.kind == "half" else values


def generate_formula(problem: ElementwiseProblem, v: Builder) -> None:
    """The settings are an F32 scale and an I32 zero point for each input, then for the output."""
    settings = CHUNK.pointer(v, "settings", I32)
    grids = [
        ((settings + 2 * index).view(F32).load(), (settings + 2 * index + 1).load())
        for index, element in enumerate([problem.input] * problem.operands + [problem.output])
        if isinstance(element, CodeType)
    ]

    def compute(*operands: Value) -> Value:
        if isinstance(problem.input, CodeType):
            values = [codes.decode(x, *grids[index]) for index, x in enumerate(operands)]
        else:
            values = [_to_floats(x) for x in operands]
        result = evaluate(problem.formula, *values)
        if isinstance(problem.output, CodeType):
            return codes.encode(result, problem.output, *grids[-1])
        return result.to(lane_type(problem.output))

    each_block(v, problem, compute)
