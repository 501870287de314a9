"""GEMM on the matmul driver: A is the rows, B a strided source, and alpha and beta the epilogue."""

from collections.abc import Sequence
from functools import cache, lru_cache, partial

from torch import Tensor

from bitlathe.jit.targets import Target
from bitlathe.jit.types import TYPE_OF
from bitlathe.kernels.cpu.blas.batches import launches
from bitlathe.kernels.cpu.linear import Layer, Linear, MatrixSlots
from bitlathe.kernels.cpu.products import Product
from bitlathe.kernels.cpu.sources import Strided as StridedSource
from bitlathe.kernels.cpu.sources import plain_arithmetic
from bitlathe.kernels.expressions import Operand, Totals, load, scalar, scalar_bits
from bitlathe.kernels.problems.blas import BlasCall, BlasKernel, BlasProblem, Strided
from bitlathe.kernels.steps import Argument, NativeCall


def build(target: Target, product: Product, problem: BlasProblem) -> BlasKernel:
    return partial(_bind, target, product, problem)


def _kernel(product: Product, problem: BlasProblem, c_step: int | None, reads_c: bool) -> Linear:
    arithmetic, source = plain_arithmetic(product), StridedSource(TYPE_OF[problem["b"]])
    total = arithmetic.total_dtype
    result = load(Totals(total)) * scalar(1, total)
    if reads_c:
        result += load(Operand(3, problem["c"], c_step)).to(total) * scalar(2, total)
    epilogue = result.to(problem["c"])
    return Linear(arithmetic, problem["a"], epilogue, source, by_bands=True, out_step=c_step)


def _bind(
    target: Target, product: Product, problem: BlasProblem, operands: Sequence[Strided]
) -> BlasCall:
    (m, k), n = operands[0].tensor.shape[-2:], operands[1].tensor.shape[-1]
    all_places = list(launches(operands, rank=2))
    instances, places = all_places[0]  # launches differ only in their offsets
    a, b, c = (
        MatrixSlots(Argument(number), down, across, batch)
        for number, (_, batch, down, across) in enumerate(places)
    )
    x, weights = a, b.transposed()
    if m > 1 and (n == 1 or abs(c.row_stride) < abs(c.column_stride)):
        x, weights, c, m, n = weights, x, c.transposed(), n, m  # C.T = B.T @ A.T writes along rows
    offsets = [[place[0] for place in each] for _, each in all_places]
    total = plain_arithmetic(product).total_dtype

    @cache
    def native(reads_c: bool) -> NativeCall:
        kernel = _kernel(product, problem, 1 if c.column_stride == 1 else None, reads_c)
        read = [MatrixSlots(Argument(3)), *[MatrixSlots(Argument(4)), c] * reads_c]
        return NativeCall([kernel.step(target, x, m, k, [Layer(weights, n, c)], read, instances)])

    @lru_cache(maxsize=1)  # they seldom change between calls
    def for_scalars(alpha: float, beta: float) -> tuple[NativeCall, int, int]:
        return native(beta != 0), scalar_bits(alpha, total), scalar_bits(beta, total)

    def call(tensors: Sequence[Tensor], scalars: Sequence[float]) -> None:
        (run, alpha, beta), (a, b, c) = for_scalars(*scalars), map(Tensor.data_ptr, tensors)
        for into_a, into_b, into_c in offsets:
            run(a + into_a, b + into_b, c + into_c, alpha, beta)

    return call
