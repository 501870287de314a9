"""The candidates for the steps of a compiled plan. Their reference is the model run eagerly."""

from functools import partial

from bitlathe.dispatch import Candidate, Table
from bitlathe.jit.targets import TARGETS
from bitlathe.kernels.cpu.conv.binding import Generator
from bitlathe.kernels.problems.conv import ConvProblem
from bitlathe.kernels.steps import Code, Kernel
from bitlathe.kernels.tables import conv


def _on_every_target(op: str) -> Table[Kernel, Code]:
    return Table(
        op,
        [
            Candidate(f"{op}.fused.{name}", partial(Code, name), target=target)
            for name, target in TARGETS.items()
        ],
    )


LOOP, POOLING, REDUCTION = map(_on_every_target, ("loop", "pooling", "reduction"))

CONV: Table[ConvProblem, Generator] = Table("conv", list(conv.generators()))
