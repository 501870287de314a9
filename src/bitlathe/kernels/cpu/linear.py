"""A linear layer as one native call that encodes the rows, multiplies and adds the bias."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from torch import Tensor

from bitlathe.formats.panels import BLOCK, Panels
from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.compiler import Module
from bitlathe.jit.launch import Program, team_size
from bitlathe.jit.scratch import scratch
from bitlathe.jit.targets import Target
from bitlathe.jit.types import F32, TYPE_OF, U8, Type
from bitlathe.jit.values import Index, Value
from bitlathe.kernels.cpu.activations import EncodedRows, encode_row, read_blocks, row_stride
from bitlathe.kernels.cpu.decode import PackedMatrix
from bitlathe.kernels.cpu.matmul import Matmul, thread_scratch_bytes, tile_for
from bitlathe.kernels.cpu.products import Arithmetic, Product
from bitlathe.kernels.problems.linear import LinearCall, LinearKernel, LinearProblem

# `scratch` is each thread's own part, then the encoded rows. `bias` may be null.
ARGUMENTS = Arguments("x", "weight", "bias", "out", "scratch", "rows", "outputs", "columns")

_WORTH_SHARING = 1 << 17  # multiplications; fewer take less time than waking a thread


@dataclass(frozen=True)
class LinearSteps:
    """The generators of a linear layer whose input, bias and output have the given type."""

    arithmetic: Arithmetic
    type: Type

    def module(self, target: Target) -> Module:
        """All steps in one module, so that a new number of rows compiles nothing."""
        steps = {"few_rows": self.few_rows, "encode": self.encode, "many_rows": self.many_rows}
        return Module.generate(target, steps)

    def few_rows(self, v: Builder) -> None:
        """Each thread encodes all rows for itself, which is quicker than meeting at a barrier."""
        matmul = self._matmul(v)
        own = replace(matmul, activations=matmul.activations.from_row(v.thread * matmul.rows))
        self._encode(own, 0, own.rows)
        own.share_few_rows()

    def encode(self, v: Builder) -> None:
        matmul = self._matmul(v)
        self._encode(matmul, *v.share(matmul.rows))

    def many_rows(self, v: Builder) -> None:
        self._matmul(v).share_many_rows()

    def _encode(self, matmul: Matmul, first: Index, stop: Value) -> None:
        v, columns = matmul.v, matmul.weights.columns
        x = ARGUMENTS.pointer(v, "x", self.type)
        with v.loop(first, stop) as row:
            read = read_blocks(x + row * columns, columns)
            encode_row(v, read, matmul.activations.from_row(row), matmul.weights)

    def _matmul(self, v: Builder) -> Matmul:
        rows, outputs, columns = (ARGUMENTS.integer(v, n) for n in ("rows", "outputs", "columns"))
        bias, out = (ARGUMENTS.pointer(v, name, self.type) for name in ("bias", "out"))
        packed, memory = (ARGUMENTS.pointer(v, name, U8) for name in ("weight", "scratch"))
        weights = PackedMatrix(self.arithmetic.weights, packed, outputs, columns)
        own = thread_scratch_bytes(v.target, self.arithmetic)
        encoded = EncodedRows(self.arithmetic, memory + v.threads * own, weights.padded_columns)
        width = tile_for(v.target, self.arithmetic).columns

        def epilogue(first: Value) -> Callable[[Value, Value], None]:
            shift = v.variable(v.constant(0, F32, width))
            with v.when(bias.address.differs(0)):
                shift.value = (bias + first).load(width, count=outputs - first).to(F32)

            def finish(row: Value, totals: Value) -> None:
                result = (totals + shift.value).to(self.type)
                (out + row * outputs + first).store(result, count=outputs - first)

            return finish

        return Matmul(v, encoded, rows, weights, epilogue, memory + v.thread * own)


@cache
def _compiled(steps: LinearSteps, target: Target) -> dict[str, int]:
    return steps.module(target).load()


def build(target: Target, product: Product, step: str, problem: LinearProblem) -> LinearKernel:
    arithmetic = Arithmetic(problem.weights, problem.route, product)
    functions = _compiled(LinearSteps(arithmetic, TYPE_OF[problem.dtype]), target)
    private_rows = step == "few_rows"
    program = Program.of(
        *(functions[name] for name in ([step] if private_rows else ["encode", step]))
    )
    run, steps, pack = program.run, program.steps, ARGUMENTS.pack
    own_bytes = thread_scratch_bytes(target, arithmetic)

    def bind(layout: Panels) -> LinearCall:
        outputs, columns = layout.rows, layout.columns
        row_bytes = row_stride(arithmetic, layout.blocks * BLOCK)
        rows_worth_sharing = _WORTH_SHARING // (outputs * columns)

        def call(x: Tensor, buffer: Tensor, bias: Tensor | None, out: Tensor, rows: int) -> None:
            threads = team_size() if rows > rows_worth_sharing else 1
            encoded_rows = threads * rows if private_rows else rows
            _, memory, _owner = scratch(threads * own_bytes + encoded_rows * row_bytes)
            shift = 0 if bias is None else bias.data_ptr()
            addresses = x.data_ptr(), buffer.data_ptr(), shift, out.data_ptr(), memory
            run(steps, pack(*addresses, rows, outputs, columns), threads)

        return call

    return bind
