"""The candidates for elementwise modes, and for conversions to and from codes."""

from functools import partial

from bitlathe.dispatch import Candidate, Table
from bitlathe.jit.targets import TARGETS
from bitlathe.kernels.cpu.elementwise import kernel
from bitlathe.kernels.elementwise_problem import ElementwiseKernel, ElementwiseProblem
from bitlathe.kernels.reference.elementwise import run_elementwise
from bitlathe.kernels.requirements import ON_CPU

_CANDIDATES: list[Candidate[ElementwiseProblem, ElementwiseKernel]] = [
    Candidate(f"elementwise.{name}", partial(kernel.build, target), [ON_CPU], target)
    for name, target in TARGETS.items()
]
_CANDIDATES += [
    Candidate("elementwise.reference", lambda problem: partial(run_elementwise, problem.mode))
]

ELEMENTWISE = Table("elementwise", _CANDIDATES)
