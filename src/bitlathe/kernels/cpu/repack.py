"""Moving a checkpoint's codes, which are rows of bits, into panels.

A block of one row is `bits` words of 32 bits. Transposing 16 rows gives a vector for each of those
words with a lane for each row, and from there every field moves to its plane by whole-lane shifts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

from torch import Tensor

from bitlathe.formats.panels import BLOCK, LINE, PANEL, QUAD, Panels, planes
from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.shuffles import transposed
from bitlathe.jit.sizes import ceil_div
from bitlathe.jit.targets import Target
from bitlathe.jit.types import U8, U32
from bitlathe.jit.values import Value
from bitlathe.kernels.problems.linear import RepackKernel, RepackProblem
from bitlathe.kernels.steps import WORTH_SHARING, Code, NativeCall, Step, named

_ARGUMENTS = Arguments("stream", "out", "matrices", "matrix_bytes", "rows", "row_bytes", "blocks")


@dataclass(frozen=True)
class Repack:
    bits: int

    def generate(self, v: Builder) -> None:
        stream, out = (_ARGUMENTS.pointer(v, name, U8) for name in _ARGUMENTS.names[:2])
        matrices, matrix_bytes, rows, row_bytes, blocks = (
            _ARGUMENTS.integer(v, name) for name in _ARGUMENTS.names[2:]
        )
        panels, side = ceil_div(rows, PANEL), 1 << (self.bits - 1).bit_length()
        with v.loop(*v.share(matrices * panels)) as item, v.loop(blocks) as block:
            matrix, panel, start = item // panels, item % panels, block * (self.bits * U32.size)
            words = []
            for row in (panel * PANEL + lane for lane in range(PANEL)):
                left = v.select(row < rows, row_bytes - start, 0)
                source = stream + ((matrix * rows + row) * row_bytes + start)
                words.append(source.load(side * U32.size, count=left).view(U32))
            by_word = transposed([v.join(words[n::side]) for n in range(side)])
            lines = out + (matrix * matrix_bytes + (panel * blocks + block) * (self.bits * LINE))
            for number, line in enumerate(self._lines(by_word)):
                (lines + number * LINE).view(U32).store(line)

    def _lines(self, words: Sequence[Value]) -> list[Value]:
        if self.bits == 8:  # a word is a quad already
            return list(words)
        fields: list[list[Value]] = [[] for _ in range(self.bits)]
        for plane in planes(self.bits):
            for column in range(BLOCK):
                word, shift = divmod(column * self.bits + plane.low, U32.bits)
                field = words[word] >> shift
                if shift + plane.width > U32.bits:
                    field |= words[word + 1] << U32.bits - shift
                line, within = plane.place(column // QUAD)
                fields[line].append((field & plane.mask) << column % QUAD * 8 + within)
        return [reduce(or_, line) for line in fields]


def build(target: Target, problem: RepackProblem) -> RepackKernel:
    code = Code(target.name, Repack(problem.bits))

    def call(layout: Panels, stream: Tensor, buffer: Tensor) -> None:
        slots = named(
            _ARGUMENTS,
            stream=stream.data_ptr(),
            out=buffer.data_ptr(),
            matrices=layout.matrices,
            matrix_bytes=layout.matrix_bytes,
            rows=layout.rows,
            row_bytes=stream.shape[-1],
            blocks=layout.blocks,
        )
        NativeCall([Step(code, slots, is_small=stream.numel() < WORTH_SHARING)])()

    return call
