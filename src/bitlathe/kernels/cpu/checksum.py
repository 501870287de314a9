"""The row and column sums that `formats/checksum.py` defines, in one pass on all threads."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from bitlathe.formats.checksum import ROW_BYTES, ROW_WORDS, Checksum
from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.launch import Program, team_size
from bitlathe.jit.targets import Target
from bitlathe.jit.types import I64
from bitlathe.kernels.problems.linear import ChecksumKernel, ChecksumProblem
from bitlathe.kernels.steps import Code, address_of

_ARGUMENTS = Arguments("data", "rows", "row_sums", "column_sums")  # the last: a row for each thread
_WORTH_SHARING = 64  # rows


@dataclass(frozen=True)
class _Sums:
    def generate(self, v: Builder) -> None:
        data, row_sums, column_sums = (
            _ARGUMENTS.pointer(v, name, I64) for name in ("data", "row_sums", "column_sums")
        )
        own, lanes = column_sums + v.thread * ROW_WORDS, 2 * v.lanes(I64)
        with v.claim(_ARGUMENTS.integer(v, "rows"), at_least=_WORTH_SHARING) as row:
            total = v.variable(v.constant(0, I64, lanes))
            with v.loop(0, ROW_WORDS, lanes) as column:
                words = (data + (row * ROW_WORDS + column)).load(lanes)
                total.value += words
                (own + column).store((own + column).load(lanes) + words)
            (row_sums + row).store(v.reduce(total.value, lambda a, b: a + b))


def build(target: Target, problem: ChecksumProblem) -> ChecksumKernel:
    program = Program.of(address_of(Code(target.name, _Sums())))

    def call(data: Tensor) -> int:
        rows = len(data) // ROW_BYTES
        threads = team_size() if rows > _WORTH_SHARING else 1
        row_sums, column_sums = np.empty(rows, "<u8"), np.zeros((threads, ROW_WORDS), "<u8")
        block = data.data_ptr(), rows, row_sums.ctypes.data, column_sums.ctypes.data
        program(_ARGUMENTS.pack(*block), threads)
        checksum = Checksum()
        checksum.add_sums(row_sums, column_sums.sum(axis=0))
        checksum.add(data[rows * ROW_BYTES :])
        return checksum.finish()

    return call
