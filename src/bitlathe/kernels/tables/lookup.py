"""The candidates for decoding rows of a weight."""

from functools import partial

from bitlathe.dispatch import Candidate, OneOf, Table
from bitlathe.formats.weights import FLOAT_DTYPES
from bitlathe.jit.targets import TARGETS
from bitlathe.kernels.cpu import lookup as generated
from bitlathe.kernels.gpu import candidates as gpu
from bitlathe.kernels.problems.linear import LookupKernel, LookupProblem
from bitlathe.kernels.reference.lookup import run_lookup
from bitlathe.kernels.requirements import F32_OR_HALF, ON_CPU

_CANDIDATES: list[Candidate[LookupProblem, LookupKernel]] = [
    Candidate(f"lookup.{name}", partial(generated.build, target), [ON_CPU, F32_OR_HALF], target)
    for name, target in TARGETS.items()
]
_CANDIDATES += gpu.LOOKUP
_CANDIDATES += [Candidate("lookup.reference", lambda _: run_lookup, [OneOf("dtype", FLOAT_DTYPES)])]

EMBEDDING = Table("embedding", _CANDIDATES, alternatives={"dtype": FLOAT_DTYPES})
DEQUANTIZE = Table("dequantize", _CANDIDATES, alternatives={"dtype": FLOAT_DTYPES})
