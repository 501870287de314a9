"""The candidates for `linear`, and what the route `auto` means."""

from bitlathe.dispatch import Candidate, OneOf, Table
from bitlathe.formats.routes import ROUTES, Route
from bitlathe.formats.weights import FLOAT_DTYPES, WeightFormat
from bitlathe.kernels.problems import LinearKernel, LinearProblem
from bitlathe.kernels.reference import linear as reference

LINEAR: Table[LinearProblem, LinearKernel] = Table(
    "linear",
    [Candidate("linear.reference", reference.build, [OneOf("dtype", FLOAT_DTYPES)])],
    alternatives={"dtype": FLOAT_DTYPES},
)


def settle_route(name: str, weights: WeightFormat, device: str) -> Route:
    return ROUTES["int16" if name == "auto" else name]
