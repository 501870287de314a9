"""What this machine reaches at best: in multiplying, and in reading memory."""

from dataclasses import dataclass
from functools import partial
from itertools import product as pairs
from timeit import repeat

import torch

from bitlathe.dispatch import best_target
from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.launch import Program, team_size
from bitlathe.jit.targets import Target
from bitlathe.jit.types import I32, U8
from bitlathe.kernels.cpu.products import Product, products_of

_ARGUMENTS = Arguments("operands", "out")
_OPERAND_BYTES = 8 << 10  # they stay in the first-level cache
_PASSES = 10_000  # over the operands, in one call
_STREAMED_BYTES = 512 << 20
_TRIES = 8  # of which the best counts


@dataclass(frozen=True)
class Peak:
    operations_per_second: float
    bytes_per_second: float


def measure_peak() -> Peak:
    if (target := best_target()) is None:
        raise ValueError("there is nothing to profile: generated code is off")
    return Peak(_operations_per_second(target), _bytes_per_second())


def _operations_per_second(target: Target) -> float:
    """Of a register tile of the target's fastest product, on every thread, with nothing else."""
    product = products_of(target)[0]
    program = Program.compile(target, {"peak": partial(_generate, product)})
    threads, width = team_size(), target.vector_bits // 8
    rows, vectors = _tile(target, product)
    operands = torch.zeros(_OPERAND_BYTES + 64 * width, dtype=torch.uint8)
    out = torch.empty(threads, rows * vectors * width, dtype=torch.uint8)
    work = partial(program, _ARGUMENTS.pack(operands.data_ptr(), out.data_ptr()), threads)
    instructions = threads * _PASSES * (_OPERAND_BYTES // width) * rows * vectors
    seconds = min(repeat(work, number=1, repeat=_TRIES))
    return 2 * instructions * (width // I32.size) * product.depth / seconds


def _bytes_per_second() -> float:
    """Of `torch.sum` over far more than any cache holds."""
    values = torch.ones(_STREAMED_BYTES // 4, dtype=torch.float32)
    return values.nbytes / min(repeat(values.sum, number=1, repeat=_TRIES))


def _tile(target: Target, product: Product) -> tuple[int, int]:
    """Its rows, and the vectors in each."""
    tile = target.tiles[product.primitive]
    return tile.rows, tile.columns * I32.bits // target.vector_bits


def _generate(product: Product, v: Builder) -> None:
    operands, out = (_ARGUMENTS.pointer(v, name, U8) for name in _ARGUMENTS.names)
    width, (rows, vectors) = v.lanes(U8), _tile(v.target, product)
    zeros = v.constant(0, product.sum, v.lanes(product.sum))
    sums = {place: v.variable(zeros) for place in pairs(range(rows), range(vectors))}
    with v.loop(_PASSES), v.loop(0, _OPERAND_BYTES, width) as offset:
        here = operands + offset
        weights = [(here + n * width).load(width).view(product.weight) for n in range(vectors)]
        for row in range(rows):
            word = (here + row * I32.size).view(I32).load()
            activations = v.broadcast(word, v.lanes(I32)).view(product.activation)
            for n, own in enumerate(weights):
                total = v.primitive(product.primitive, sums[row, n].value, own, activations)
                sums[row, n].value = v.primitive("pin", total)
    for index, each in enumerate(sums.values()):
        (out + (v.thread * len(sums) + index) * width).store(each.value.view(U8))
