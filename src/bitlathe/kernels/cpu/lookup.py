"""Decoding whole rows of a weight, for embeddings and for `dequantize`."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from bitlathe.formats.panels import BLOCK, PANEL, QUAD, QUADS, Panels
from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.launch import Program, team_size
from bitlathe.jit.targets import Target
from bitlathe.jit.types import F32, I32, I64, TYPE_OF, U8, U32
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.decode import PackedMatrix, Scaling, Strip, uniform_columns
from bitlathe.kernels.cpu.refinements import (
    BlockReader,
    column_scaled,
    low_rank_block,
    rotated_chunks,
)
from bitlathe.kernels.problems.linear import LookupKernel, LookupProblem

# Row numbers count through the whole stack. A null `picks` means all rows in order.
ARGUMENTS = Arguments("weight", "picks", "out", "count", "rows", "columns", "matrix_bytes")

_WORTH_SHARING = 1 << 15  # weights


def decode_block(v: Builder, row: Strip, column: Value) -> Value:
    """The 32 scaled levels of one row that start at `column`, as F32."""
    format, quads = row.format, row.quads(column)
    if format.codebook == "group":
        codes = quads.low.to(I32)
        return v.join([row.own_levels(column + at, codes[at]) for at in range(BLOCK)])
    if format.has_integer_codes and quads.high is None:
        levels = (quads.low.to(I32) - format.zero_code).to(F32)
    else:
        by_step = v.join([quads.floats(step) for step in range(QUAD)])
        levels = by_step.shuffle(at % QUAD * QUADS + at // QUAD for at in range(BLOCK))
    run = uniform_columns(format)
    groups = [row.scaling(column + within) for within in range(0, BLOCK, run)]
    scales = v.join([v.broadcast(group.scale, run) for group in groups])
    offsets = [v.broadcast(group.offset, run) for group in groups if group.offset is not None]
    return Scaling(scales, v.join(offsets) if offsets else None).apply(levels)


def decode_row(v: Builder, matrix: PackedMatrix, row: Value) -> Iterator[tuple[Value, Value]]:
    """Yields once, inside a loop over the row's blocks: the column, and the weights in F32."""
    format, strip = matrix.format, matrix.strip(row // PANEL, row % PANEL, lanes=1)

    def unrotated(column: Value) -> Value:
        block = decode_block(v, strip, column)
        return block + low_rank_block(v, matrix, row, column) if format.rank else block

    yield from in_input_space(v, matrix, unrotated)


def in_input_space(
    v: Builder, matrix: PackedMatrix, read: BlockReader
) -> Iterator[tuple[Value, Value]]:
    """As `decode_row`, for any row: the matrix's rotation and column scales are undone."""
    with (
        rotated_chunks(v, read, matrix.columns, matrix.format.rotation, inverse=True) as chunk,
        v.loop(chunk.first, chunk.stop, BLOCK) as column,
    ):
        yield column, column_scaled(matrix, column, chunk.read(column))


def generate(problem: LookupProblem, v: Builder) -> None:
    format, type, largest = problem.weights, TYPE_OF[problem.dtype], torch.finfo(problem.dtype).max
    count, rows, columns, matrix_bytes = (ARGUMENTS.integer(v, n) for n in ARGUMENTS.names[3:])
    stack, picks = ARGUMENTS.pointer(v, "weight", U8), ARGUMENTS.pointer(v, "picks", I64)
    out = ARGUMENTS.pointer(v, "out", type)
    with v.loop(*v.share(count)) as index:
        picked = v.variable(index)
        with v.when(picks.address.differs(0)):
            picked.value = (picks + index).load()
        matrix = PackedMatrix(format, stack + picked.value // rows * matrix_bytes, rows, columns)
        for column, weights in decode_row(v, matrix, picked.value % rows):
            if type != F32:  # a grid may reach just past the largest half; no weight is infinite
                weights = v.minimum(v.maximum(weights, -largest), largest)
            store_block(v, matrix, out + index * columns, column, weights.to(type))


def store_block(
    v: Builder, matrix: PackedMatrix, row: Pointer, column: Value, weights: Value
) -> None:
    count = matrix.columns - column
    if not matrix.format.permuted:
        (row + column).store(weights, count=count)
        return
    block, order = v.stack(weights.type, BLOCK), matrix.extra("permutation").view(U32) + column
    block.store(weights)
    with v.loop(v.minimum(count, BLOCK)) as within:
        index = v.minimum((order + within).load().to(I64), matrix.columns - 1)  # never off the row
        (row + index).store((block + within).load())


def build(target: Target, problem: LookupProblem) -> LookupKernel:
    program = Program.compile(target, {"lookup": partial(generate, problem)})

    def call(layout: Panels, buffer: Tensor, picks: Tensor | None, out: Tensor) -> None:
        weights = out.numel()
        addresses = buffer.data_ptr(), 0 if picks is None else picks.data_ptr(), out.data_ptr()
        sizes = weights // layout.columns, layout.rows, layout.columns, layout.matrix_bytes
        program(ARGUMENTS.pack(*addresses, *sizes), team_size() if weights > _WORTH_SHARING else 1)

    return call
