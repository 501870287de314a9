"""The candidates for attention."""

from functools import partial

from bitlathe.dispatch import Candidate, OneOf, Table
from bitlathe.formats.weights import FLOAT_DTYPES
from bitlathe.jit.targets import TARGETS
from bitlathe.kernels.cpu.attention import GeneratedAttention
from bitlathe.kernels.problems.attention import AttentionKernel, AttentionProblem
from bitlathe.kernels.reference.attention import ReferenceAttention
from bitlathe.kernels.requirements import F32_OR_HALF, ON_CPU

_CANDIDATES: list[Candidate[AttentionProblem, AttentionKernel]] = [
    Candidate(
        f"attention.{name}", partial(GeneratedAttention, target), [ON_CPU, F32_OR_HALF], target
    )
    for name, target in TARGETS.items()
]
_CANDIDATES += [
    Candidate("attention.reference", ReferenceAttention, [ON_CPU, OneOf("dtype", FLOAT_DTYPES)])
]

ATTENTION = Table("attention", _CANDIDATES, alternatives={"dtype": FLOAT_DTYPES})
