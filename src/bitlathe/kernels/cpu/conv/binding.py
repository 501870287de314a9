"""Calling a convolution's generated code from Python."""

import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import ClassVar, Protocol

from torch import Tensor

from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.compiler import Module
from bitlathe.jit.launch import Program, team_size
from bitlathe.jit.scratch import scratch
from bitlathe.jit.targets import Target
from bitlathe.kernels.cpu.conv.plan import ADDRESSES, Step
from bitlathe.kernels.problems.geometry import Geometry

_WORTH_SHARING = 1 << 17  # multiplications; fewer take less time than waking a thread


class Generator(Protocol):
    """One function that serves every geometry. Equal ones share their code."""

    arguments: ClassVar[Arguments]

    def __hash__(self) -> int: ...

    def generate(self, v: Builder) -> None: ...

    def steps(self, target: Target, geometry: Geometry) -> list[Step]:
        """The function runs once for each."""


@cache
def _compiled(generator: Generator, target: Target) -> int:
    return Module.generate(target, {"convolve": generator.generate}).load()["convolve"]


@dataclass(frozen=True)
class Launch:
    """A generator's code with the argument blocks for one geometry."""

    steps: list[Step]
    program: Program
    blocks: list[bytes]  # each without its addresses
    thread_bytes: int
    threads: Callable[[], int]

    @classmethod
    def of(cls, generator: Generator, target: Target, geometry: Geometry) -> "Launch":
        steps, function = generator.steps(target, geometry), _compiled(generator, target)
        slots, sizes = zip(*(step.slots(generator.arguments) for step in steps), strict=True)
        blocks = [array("q", each).tobytes() for each in slots]
        lengths = (8 * len(ADDRESSES.names) + len(block) for block in blocks[:-1])
        program = Program((function, offset) for offset in accumulate(lengths, initial=0))
        work = math.prod(geometry.output_shape) * geometry.columns
        threads = team_size if work > _WORTH_SHARING else lambda: 1
        return cls(steps, program, blocks, max(sizes), threads)

    def __call__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, operand: int = 0
    ) -> None:
        threads = self.threads()
        _, memory, _owner = scratch(threads * self.thread_bytes)
        shift = 0 if bias is None else bias.data_ptr()
        head = ADDRESSES.pack(
            x.data_ptr(), weight.data_ptr(), shift, out.data_ptr(), memory, operand, 0
        )
        self.program(head + head.join(self.blocks), threads)
