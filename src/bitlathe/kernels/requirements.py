"""Requirements that several operators' generated candidates share."""

from dataclasses import dataclass
from typing import Protocol

import torch

from bitlathe.dispatch import OneOf
from bitlathe.formats.routes import Route
from bitlathe.formats.weights import WeightFormat
from bitlathe.kernels.cpu.products import Product

ON_CPU = OneOf("device", ("cpu",))
F32_OR_HALF = OneOf("dtype", (torch.float32, torch.bfloat16, torch.float16))


class Multiplication(Protocol):
    @property
    def weights(self) -> WeightFormat: ...

    @property
    def route(self) -> Route: ...


@dataclass(frozen=True)
class ExactWith:
    """The product can do the route's arithmetic on these weights, and lose nothing."""

    product: Product

    def objection(self, problem: Multiplication, /) -> str | None:
        return self.product.objection(problem.weights, problem.route)
