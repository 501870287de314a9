"""The candidates for decoding rows of a weight."""

from bitlathe.dispatch import Candidate, OneOf, Table
from bitlathe.formats.weights import FLOAT_DTYPES
from bitlathe.kernels.problems import LookupKernel, LookupProblem
from bitlathe.kernels.reference.lookup import run_lookup


def _table(op: str) -> Table[LookupProblem, LookupKernel]:
    reference: Candidate[LookupProblem, LookupKernel] = Candidate(
        "lookup.reference", lambda _: run_lookup, [OneOf("dtype", FLOAT_DTYPES)]
    )
    return Table(op, [reference], alternatives={"dtype": FLOAT_DTYPES})


EMBEDDING = _table("embedding")
DEQUANTIZE = _table("dequantize")
