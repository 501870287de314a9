"""Running one plan over and over on the same weights, as a token loop does.

Streaming the weights leaves Python's code and data out of the cache. Looking through a model and
its few hundred tensors for each token would then take as long as a small model's arithmetic.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from bitlathe.graph.memory import Frame
from bitlathe.graph.plan import Plan
from bitlathe.graph.traced import Traced
from bitlathe.nn._weight import QuantizedWeight


class Replay:
    """Call it with dense tensors like those that were traced. It serves one thread."""

    def __init__(self, traced: Traced, plan: Plan, weights: Sequence[Tensor]) -> None:
        self._traced, self._plan = traced, plan
        # An alias keeps the memory alive even if someone assigns to a weight's `data` meanwhile.
        self._arguments: list[Any] = [
            x if isinstance(x, QuantizedWeight) else x.detach() for x in weights
        ]
        self._weights = len(weights)
        self._frame: Frame | None = None

    def __call__(self, *tensors: Tensor) -> list[Any]:
        plan, sizes = self._plan, self._traced.open_sizes(tensors)
        if sizes is None:
            shapes = [list(tensor.shape) for tensor in tensors]
            raise RuntimeError(f"the model was not traced for inputs of {shapes}")
        arguments, first = self._arguments, self._weights
        arguments[first:] = *tensors, *sizes  # a new list would touch every weight's object
        if self._frame is None:
            self._frame = plan.frame(arguments)
        else:
            plan.refit(self._frame, arguments, range(first, first + len(tensors)))
        plan.execute(self._frame)
        return [result(self._frame) for result in plan.results]
