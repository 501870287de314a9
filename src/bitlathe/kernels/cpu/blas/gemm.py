"""GEMM as one native call. Threads claim *pieces* of C, and share nothing."""

import struct
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.launch import Program, team_size
from bitlathe.jit.scratch import scratch
from bitlathe.jit.sizes import ceil_div, round_up
from bitlathe.jit.targets import Target, Tile
from bitlathe.jit.types import F64, TYPE_OF, U32
from bitlathe.jit.values import Value
from bitlathe.kernels.cpu.blas.batches import launches
from bitlathe.kernels.cpu.blas.packing import Matrix
from bitlathe.kernels.cpu.blas.piece import LINE, Memory, Piece, band_rows, slab_steps
from bitlathe.kernels.cpu.products import Product
from bitlathe.kernels.problems.blas import BlasCall, BlasKernel, BlasProblem, Strided

_PIECE_ROWS, _PIECE_COLUMNS = 1024, 512  # at most; the larger, the less is packed twice
_WORTH_SHARING = 1 << 18  # multiplications


class Blocking(NamedTuple):
    """The size of a piece, and where the parts of a thread's scratch memory start, in lanes."""

    piece_rows: int
    piece_columns: int
    stripes: int
    totals: int
    biases: int
    per_thread: int


_STRIDES = ("_batch", "_row", "_column")
# Then come alpha and beta, as F64.
ARGUMENTS = Arguments(
    *("a", "b", "c", "scratch", "instances", "m", "n", "k", *Blocking._fields),
    *(name + field for name in "abc" for field in _STRIDES),
)


def _blocking(tile: Tile, instances: int, m: int, n: int, threads: int) -> Blocking:
    """The fewest pieces that keep all threads about equally busy."""
    down, across = ceil_div(m, _PIECE_ROWS), ceil_div(n, _PIECE_COLUMNS)
    while (pieces := instances * down * across) % threads and pieces < 4 * threads:
        if m / down >= n / across:  # on a tie, so that no two threads write one line
            down += 1
        else:
            across += 1
    rows = ceil_div(m, down * tile.rows) * tile.rows
    columns = ceil_div(n, across * tile.columns) * tile.columns
    band = min(rows, band_rows(tile)) + LINE + tile.rows  # the last square may reach past it
    stripes = band * slab_steps(tile)
    totals = stripes + columns * slab_steps(tile)
    biases = totals + rows * columns
    return Blocking(rows, columns, stripes, totals, biases, biases + round_up(rows, LINE))


def generate(product: Product, problem: BlasProblem, v: Builder) -> None:
    instances, m, n, k, height, width = (
        ARGUMENTS.integer(v, name)
        for name in ("instances", "m", "n", "k", "piece_rows", "piece_columns")
    )
    own = ARGUMENTS.pointer(v, "scratch", U32) + v.thread * ARGUMENTS.integer(v, "per_thread")
    parts = (own + ARGUMENTS.integer(v, name) for name in ("stripes", "totals", "biases"))
    memory = Memory(width, own, *parts)
    scalars = (v.arguments + len(ARGUMENTS.names)).view(F64)
    factors = [(scalars + i).load().to(product.sum) for i in range(2)]
    down, across = ceil_div(m, height), ceil_div(n, width)
    with v.claim(instances * down * across) as index:

        def matrix(name: str, rows: Value, columns: Value) -> Matrix:
            batch, *strides = (ARGUMENTS.integer(v, name + field) for field in _STRIDES)
            first = ARGUMENTS.pointer(v, name, TYPE_OF[problem[name]])
            return Matrix(first + index // (down * across) * batch, rows, columns, *strides)

        row, column = index // across % down * height, index % across * width
        a = matrix("a", m, k).from_corner(row, 0)
        b = matrix("b", k, n).from_corner(0, column)
        c = matrix("c", m, n).from_corner(row, column)
        size = v.minimum(c.rows, height), v.minimum(c.columns, width)
        Piece(v, product, memory, factors, a, b, c, *size).compute()


def build(target: Target, product: Product, problem: BlasProblem) -> BlasKernel:
    program = Program.compile(target, {"gemm": partial(generate, product, problem)})
    return partial(_bind, program, target.tiles[product.primitive])


def _bind(program: Program, tile: Tile, operands: Sequence[Strided]) -> BlasCall:
    (m, k), n = operands[0].tensor.shape[-2:], operands[1].tensor.shape[-1]
    all_places = list(launches(operands, rank=2))
    instances, places = all_places[0]  # launches differ only in their offsets
    left, right, strides = 0, 1, [place[1:] for place in places]
    if m > 1 and (n == 1 or abs(strides[2][1]) < abs(strides[2][2])):
        left, right, m, n = 1, 0, n, m  # C.T = B.T @ A.T, which writes along rows
        strides = [[batch, column, row] for batch, row, column in strides]
    threads = team_size() if instances * m * n * k >= _WORTH_SHARING else 1
    blocking = _blocking(tile, instances, m, n, threads)
    sizes = (instances, m, n, k, *blocking, *strides[left], *strides[right], *strides[2])
    offsets = [(each[left][0], each[right][0], each[2][0]) for _, each in all_places]
    scratch_bytes = threads * blocking.per_thread * U32.size

    def call(tensors: Sequence[Tensor], scalars: Sequence[float]) -> None:
        _, memory, _owner = scratch(scratch_bytes)
        a, b, c = tensors[left].data_ptr(), tensors[right].data_ptr(), tensors[2].data_ptr()
        for into_a, into_b, into_c in offsets:
            block = ARGUMENTS.pack(a + into_a, b + into_b, c + into_c, memory, *sizes)
            program(block + struct.pack("2d", *scalars), threads)

    return call
