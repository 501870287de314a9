"""The operand types of tensor cores, and which routes and weights each multiplies exactly."""

from dataclasses import dataclass
from functools import cache

import torch

from bitlathe.formats.names import dtype_name
from bitlathe.formats.numbers import Integer, Number
from bitlathe.formats.routes import Route
from bitlathe.formats.weights import WeightFormat
from bitlathe.kernels.requirements import Multiplication


@dataclass(frozen=True)
class Product:
    """Codes of activations times levels of weights. Both scales are applied to the sums."""

    operand: torch.dtype
    routes: tuple[str, ...]  # those whose codes the operand holds

    def objection(self, problem: Multiplication, /) -> str | None:
        if problem.route.name not in self.routes:
            return f"route is {problem.route.name}; needs {' or '.join(self.routes)}"
        return unscaled_objection(problem.weights, problem.route, self.operand)


INT8 = Product(torch.int8, ("int8",))
FP8 = Product(torch.float8_e4m3fn, ("fp8",))
FP16 = Product(torch.float16, ("int8", "fp8", "fp16"))


def unscaled_objection(weights: WeightFormat, route: Route, operand: torch.dtype) -> str | None:
    """Why the weights' levels cannot be operands as they are."""
    if weights.group is not None:
        return f"weights are in groups of {weights.group}; needs one scale for each output"
    integer_range = weights.range_for(route)
    if (
        weights.codebook
        or (integer_range and not integer_range.exact)
        or not _holds(operand, weights.grid)
    ):
        return f"{dtype_name(operand)} does not hold the levels of {weights}"
    return None


@cache
def _holds(operand: torch.dtype, number: Number) -> bool:
    levels = torch.from_numpy(number.ladder)
    if operand == torch.int8:  # integers are centred first
        return isinstance(number, Integer) and number.bits <= 8
    return torch.equal(levels.to(operand).float(), levels)
