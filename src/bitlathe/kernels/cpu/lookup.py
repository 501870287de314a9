"""Decoding whole rows of a weight, for embeddings and for `dequantize`."""

from functools import partial

import torch
from torch import Tensor

from bitlathe.formats.panels import BLOCK, PANEL, QUADS, Panels
from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.compiler import Module
from bitlathe.jit.launch import Program, team_size
from bitlathe.jit.targets import Target
from bitlathe.jit.types import F32, I32, I64, TYPE_OF, U8, U32
from bitlathe.jit.values import Value
from bitlathe.kernels.cpu.decode import PackedMatrix, Scaling, Strip, as_floats, uniform_columns
from bitlathe.kernels.problems import LookupKernel, LookupProblem

# Row numbers count through the whole stack. A null `picks` means all rows in order.
ARGUMENTS = Arguments("weight", "picks", "out", "count", "rows", "columns", "matrix_bytes")

_WORTH_SHARING = 1 << 15  # weights


def decode_block(v: Builder, row: Strip, column: Value) -> Value:
    """The 32 weights of one row that start at `column`, as F32."""
    codes = v.join([row.codes(column, quad).view(U32) for quad in range(QUADS)]).view(U8)
    run = uniform_columns(row.format)
    groups = [row.scaling(column + within) for within in range(0, BLOCK, run)]
    scales = v.join([v.broadcast(group.scale, run) for group in groups])
    offsets = [v.broadcast(group.offset, run) for group in groups if group.offset is not None]
    scaling = Scaling(scales, v.join(offsets) if offsets else None)
    return as_floats(codes.to(I32), scaling, row.format)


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
        row = picked.value % rows
        strip = matrix.strip(row // PANEL, row % PANEL, lanes=1)
        with v.loop(0, columns, BLOCK) as column:
            weights = decode_block(v, strip, column)
            if type != F32:  # a grid may reach just past the largest half; no weight is infinite
                weights = v.minimum(v.maximum(weights, -largest), largest)
            (out + index * columns + column).store(weights.to(type), count=columns - column)


def module(target: Target, problem: LookupProblem) -> Module:
    return Module.generate(target, {"lookup": partial(generate, problem)})


def build(target: Target, problem: LookupProblem) -> LookupKernel:
    program = Program.of(module(target, problem).load()["lookup"])

    def call(layout: Panels, buffer: Tensor, picks: Tensor | None, out: Tensor) -> None:
        weights = out.numel()
        addresses = buffer.data_ptr(), 0 if picks is None else picks.data_ptr(), out.data_ptr()
        sizes = weights // layout.columns, layout.rows, layout.columns, layout.matrix_bytes
        program(ARGUMENTS.pack(*addresses, *sizes), team_size() if weights > _WORTH_SHARING else 1)

    return call
