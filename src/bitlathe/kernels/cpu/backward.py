"""A linear layer's gradient for its input, `dy @ weight`, straight from the packed weight."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from bitlathe.formats.panels import Panels
from bitlathe.formats.rotation import USUAL_RUN
from bitlathe.formats.weights import WeightFormat
from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.sizes import ceil_div, round_up
from bitlathe.jit.targets import Target
from bitlathe.jit.types import F32, TYPE_OF, U8
from bitlathe.kernels.cpu.activations import read_blocks
from bitlathe.kernels.cpu.decode import PackedMatrix
from bitlathe.kernels.cpu.linear import Layer, Linear, MatrixSlots
from bitlathe.kernels.cpu.lookup import in_input_space, store_block
from bitlathe.kernels.cpu.products import Arithmetic
from bitlathe.kernels.cpu.sources.transposed import Transposed
from bitlathe.kernels.expressions import Operand, Totals, constant, load, scalar, where
from bitlathe.kernels.problems.linear import GradientProblem, LinearCall, LinearKernel
from bitlathe.kernels.steps import Argument, Code, NativeCall, Step

# Rows of the weight that one step sums over, so that a band of `dy` stays in the second cache.
_LONGEST_SUM = 1024


@dataclass(frozen=True)
class _ToInputSpace:
    """Undo the weight's rotation, column scales and permutation on rows of float32."""

    format: WeightFormat
    dtype: torch.dtype

    arguments = Arguments("sums", "weight", "dx", "rows", "outputs", "columns")

    def generate(self, v: Builder) -> None:
        rows, outputs, columns = (self.arguments.integer(v, n) for n in self.arguments.names[3:])
        matrix = PackedMatrix(
            self.format, self.arguments.pointer(v, "weight", U8), outputs, columns
        )
        sums, dx = (
            self.arguments.pointer(v, "sums", F32),
            self.arguments.pointer(v, "dx", TYPE_OF[self.dtype]),
        )
        with v.loop(*v.share(rows)) as row:
            read = read_blocks(sums + row * columns, columns)
            for column, values in in_input_space(v, matrix, read):
                store_block(v, matrix, dx + row * columns, column, values.to(dx.type))


def build(target: Target, arithmetic: Arithmetic, problem: GradientProblem) -> LinearKernel:
    format, dtype = problem.weights, problem.dtype
    is_first, earlier = scalar(1, torch.int32) > 0, load(Operand(2, torch.float32, 1))
    epilogue = load(Totals()) + where(is_first, constant(0.0, torch.float32), earlier)
    kernel = Linear(arithmetic, dtype, epilogue, Transposed(format), few_rows=False)
    needs_last_pass = format.is_refined or dtype != torch.float32
    works_in_place = dtype == torch.float32 and not format.permuted

    def bind(layout: Panels) -> LinearCall:
        outputs, columns = layout.rows, layout.columns
        length = round_up(ceil_div(outputs, ceil_div(outputs, _LONGEST_SUM)), USUAL_RUN)
        tops = range(0, outputs, length)

        @cache
        def native(rows: int) -> NativeCall:
            weight, sums, dx, *parts = map(Argument, range(3 + len(tops)))
            steps, totals = [], MatrixSlots(sums, columns)
            for top, dy in zip(tops, parts, strict=True):
                layer = Layer(MatrixSlots(weight, outputs, top), columns, totals)
                sizes, operands = (
                    (rows, min(length, outputs - top)),
                    [MatrixSlots(int(not top)), totals],
                )
                steps.append(
                    kernel.step(target, MatrixSlots(dy, outputs), *sizes, [layer], operands)
                )
            if needs_last_pass:
                code = Code(target.name, _ToInputSpace(format, dtype))
                steps.append(
                    Step(
                        code, [sums, weight, dx, rows, outputs, columns], is_small=steps[0].is_small
                    )
                )
            return NativeCall(steps)

        def call(dy: Tensor, buffer: Tensor, _: Tensor | None, dx: Tensor, rows: int) -> None:
            sums = dx if works_in_place else torch.empty_like(dx, dtype=torch.float32)
            parts = (dy.data_ptr() + top * dy.itemsize for top in tops)
            native(rows)(buffer.data_ptr(), sums.data_ptr(), dx.data_ptr(), *parts)

        return call

    return bind
