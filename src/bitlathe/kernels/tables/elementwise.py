"""The candidates for elementwise modes, and for conversions to and from codes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from bitlathe.dispatch import Candidate, Table
from bitlathe.formats.qtypes import CodeType
from bitlathe.jit.targets import TARGETS, Target
from bitlathe.jit.targets.portable import PRIMITIVES
from bitlathe.kernels.cpu.elementwise import kernel, tabulated
from bitlathe.kernels.gpu import candidates as gpu
from bitlathe.kernels.problems.elementwise import (
    ElementwiseCall,
    ElementwiseKernel,
    ElementwiseProblem,
)
from bitlathe.kernels.reference import elementwise as reference
from bitlathe.kernels.requirements import ON_CPU

# Modes whose arithmetic takes longer than a load for each element.
_COSTLY = frozenset({
    "exp", "expm1", "log", "log1p", "sin", "cos", "asin", "acos", "sigmoid", "tanh", "erf", "erfc",
    "erfinv", "erfcinv", "mod", "pow", "atan2", "log_sum_exp", "fuse_add_sigmoid", "fuse_add_tanh",
})  # fmt: skip
_USES_PER_ENTRY = 4
_FEWEST_LOOKUPS = 1 << 17  # fewer are computed in the time that Python takes to ask for a table


@dataclass(frozen=True)
class FitsTable:
    index_bits: int
    code_bits: int  # of the output

    def objection(self, problem: ElementwiseProblem, /) -> str | None:
        if not (isinstance(problem.input, CodeType) and isinstance(problem.output, CodeType)):
            return "tables map codes to codes"
        bits = tabulated.index_bits(problem)
        if bits > self.index_bits:
            return f"the operands have {bits} bits; this table takes {self.index_bits}"
        if problem.output.bits > self.code_bits:
            return f"results have {problem.output.bits} bits; this table holds {self.code_bits}"
        if problem.size < (fewest := max(_USES_PER_ENTRY << bits, _FEWEST_LOOKUPS)):
            return f"a table pays from {fewest:,} elements"
        return None


class IsCostly:
    def objection(self, problem: ElementwiseProblem, /) -> str | None:
        return None if problem.mode in _COSTLY else f"computing {problem.mode} is as quick"


def _builder(
    prepare: Callable[..., ElementwiseCall], *settings: object
) -> Callable[[ElementwiseProblem], ElementwiseKernel]:
    return lambda problem: partial(prepare, *settings, problem)


def _generated(target: Target) -> Iterator[Candidate[ElementwiseProblem, ElementwiseKernel]]:
    name = f"elementwise.{{}}.{target.name}".format
    if target.primitives["look_up_bytes"] is not PRIMITIVES["look_up_bytes"]:
        build = _builder(tabulated.prepare, tabulated.generate_shuffles, target)
        yield Candidate(name("shuffles"), build, [ON_CPU, FitsTable(8, 8)], target)
    build = _builder(tabulated.prepare, tabulated.generate_loads, target)
    yield Candidate(name("table"), build, [ON_CPU, FitsTable(16, 32), IsCostly()], target)
    yield Candidate(name("formula"), _builder(kernel.prepare, target), [ON_CPU], target)


_CANDIDATES = [candidate for target in TARGETS.values() for candidate in _generated(target)]
_CANDIDATES += gpu.ELEMENTWISE
ELEMENTWISE = Table(
    "elementwise", [*_CANDIDATES, Candidate("elementwise.reference", reference.build)]
)
