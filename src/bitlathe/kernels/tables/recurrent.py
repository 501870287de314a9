"""The candidates for `recurrent`: one direction of one layer, over all of its steps."""

from functools import partial

from bitlathe.dispatch import Candidate, OneOf, Table, best_target
from bitlathe.formats.routes import ROUTES
from bitlathe.formats.weights import FLOAT_DTYPES, WeightFormat
from bitlathe.jit import host
from bitlathe.jit.targets import TARGETS
from bitlathe.kernels.cpu.recurrent import launch
from bitlathe.kernels.cpu.recurrent.encoders import PAIRED_BYTES
from bitlathe.kernels.problems.recurrent import QuantizedProduct, RecurrentKernel, RecurrentProblem
from bitlathe.kernels.reference import recurrent as reference
from bitlathe.kernels.requirements import F32_OR_HALF, ON_CPU
from bitlathe.kernels.tables.linear import settle_route

_GENERATED: list[Candidate[RecurrentProblem, RecurrentKernel]] = [
    Candidate(f"recurrent.{name}", partial(launch.build, target), [ON_CPU, F32_OR_HALF], target)
    for name, target in TARGETS.items()
]
RECURRENT: Table[RecurrentProblem, RecurrentKernel] = Table(
    "recurrent",
    [
        *_GENERATED,
        Candidate("recurrent.reference", reference.build, [OneOf("dtype", FLOAT_DTYPES)]),
    ],
    alternatives={"dtype": FLOAT_DTYPES},
)


def settle_product(
    route: str, weights: WeightFormat, device: str, *, bounded_state: bool
) -> QuantizedProduct:
    """What `auto` means for a matrix. With `bounded_state`, its rows stay within +-1.

    Calibrated integer weights take u8 inputs. Bounded states have no outliers, so they need
    neither 16 bits nor a scale for each 32, and take bytes with one scale where that is faster.
    """
    if weights.static and weights.is_plain and route in ("auto", "int8"):
        return QuantizedProduct(weights, ROUTES["int8"], "u8")
    settled = settle_route(route, weights, device)
    if route == "auto" and bounded_state and weights.is_plain:
        tiles = (best_target() or host.best_target()).tiles
        if settled == ROUTES["int16"] and PAIRED_BYTES.primitive in tiles:
            return QuantizedProduct(weights, ROUTES["int8"], "paired int8")
        if settled == ROUTES["int8_grouped"] and weights.group is None:
            return QuantizedProduct(weights, ROUTES["int8"])
    return QuantizedProduct(weights, settled)
