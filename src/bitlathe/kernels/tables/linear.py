"""The candidates for `linear`, and what the route `auto` means."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from bitlathe.dispatch import Candidate, OneOf, Table, best_target
from bitlathe.formats.routes import BYTES_BY_RUN, INT16_BY_RUN, ROUTES, Route
from bitlathe.formats.weights import FLOAT_DTYPES, WeightFormat
from bitlathe.jit import host
from bitlathe.jit.targets import TARGETS, Target
from bitlathe.kernels.cpu.linear import GeneratedLinear
from bitlathe.kernels.cpu.matmul import most_streamed_rows
from bitlathe.kernels.cpu.products import Arithmetic, Product, products_of
from bitlathe.kernels.gpu import candidates as gpu
from bitlathe.kernels.problems.linear import ANY_ROWS, MANY_ROWS, LinearKernel, LinearProblem
from bitlathe.kernels.reference import linear as reference
from bitlathe.kernels.requirements import F32_OR_HALF, ON_CPU, ExactWith

# The routes that an outlier among the activations cannot spoil, fastest first.
_SAFE_ROUTES = {8: ROUTES["int8_grouped"], 16: ROUTES["int16"], 32: ROUTES["dequantize"]}
_SAFE_ONCE_ROTATED = _SAFE_ROUTES | {8: BYTES_BY_RUN, 16: INT16_BY_RUN}


@dataclass(frozen=True)
class RowsAtMost:
    limit: int | None = None  # by default, the most that this format streams

    def objection(self, problem: LinearProblem, /) -> str | None:
        limit = self.limit or most_streamed_rows(problem.weights)
        if problem.rows <= limit:
            return None
        if problem.rows == ANY_ROWS:
            return "the number of rows varies from call to call"
        return f"past {limit} rows it pays to decode each weight only once"


def _build(target: Target, product: Product, problem: LinearProblem) -> GeneratedLinear:
    arithmetic = Arithmetic(problem.weights, problem.route, product)
    return GeneratedLinear(target, arithmetic, problem.dtype)


def _generated() -> Iterator[Candidate[LinearProblem, LinearKernel]]:
    """`few_rows` streams the weights, `many_rows` stages them, and `any_rows` picks as it runs."""
    loops = {"few_rows": None, "many_rows": MANY_ROWS, "any_rows": ANY_ROWS}
    for target in TARGETS.values():
        for product in products_of(target):
            for name, rows in loops.items():
                yield Candidate(
                    f"linear.{product.name}.{name}.{target.name}",
                    partial(_build, target, product),
                    [ON_CPU, F32_OR_HALF, ExactWith(product), RowsAtMost(rows)],
                    target,
                )


LINEAR: Table[LinearProblem, LinearKernel] = Table(
    "linear",
    [
        *_generated(),
        *gpu.LINEAR,
        Candidate("linear.reference", reference.build, [OneOf("dtype", FLOAT_DTYPES)]),
    ],
    alternatives={"dtype": FLOAT_DTYPES},
)


def settle_route(name: str, weights: WeightFormat, device: str) -> Route:
    """`auto` is the safe route of the fastest product that can take these weights.

    With generated code off it is what the processor would run, so the reference can check that.
    """
    if name != "auto":
        return ROUTES[name]
    if device == "cpu":
        routes = (
            _SAFE_ONCE_ROTATED if weights.rotation and weights.rotation.signed else _SAFE_ROUTES
        )
        for product in products_of(best_target() or host.best_target()):
            route = routes[product.activation.bits]
            fixable = route.has_row_scale or not weights.static
            if fixable and product.objection(weights, route) is None:
                return route
    return ROUTES["int16" if weights.static else "dequantize"]
