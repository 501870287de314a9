"""The candidates for elementwise modes, and for conversions to and from codes."""

from functools import partial

from bitlathe.dispatch import Candidate, Table
from bitlathe.kernels.elementwise_problem import ElementwiseKernel, ElementwiseProblem
from bitlathe.kernels.reference.elementwise import run_elementwise

_CANDIDATES: list[Candidate[ElementwiseProblem, ElementwiseKernel]] = [
    Candidate("elementwise.reference", lambda problem: partial(run_elementwise, problem.mode))
]

ELEMENTWISE = Table("elementwise", _CANDIDATES)
