"""Running a decode step's plan again for the next token, without passing through Dynamo.

Streaming the weights leaves Python's code and data cold, so that its guards and the handling of a
few hundred tensors would take longer than a small model's arithmetic.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from bitlathe.graph.caches import POSITIONS, claim_room, release_room
from bitlathe.graph.watching import Run


class Replay:
    """Continues `run`, which made each of its caches one position longer.

    The caller vouches that only the sizes and inputs which it passes to `step` change.
    """

    def __init__(self, run: Run, result: int) -> None:
        self._plan, self._frame, self._arguments = run.plan, run.frame, list(run.arguments)
        self._result = self._plan.results[result]
        self._caches = [self._frame.tensors[new] for _, new in self._plan.caches]
        self.positions: int = self._caches[0].size(POSITIONS)
        self._room = min(map(claim_room, self._caches))
        self._lengths = [
            index
            for index, value in enumerate(self._arguments)
            if type(value) is int and value in (self.positions - 1, self.positions)
        ]
        for (old, _), cache in zip(self._plan.caches, self._caches, strict=True):
            self._frame.hold(old, cache)

    def step(self, inputs: Mapping[int, Tensor]) -> Any:
        """The result with these arguments replaced. None if the plan cannot serve this step.

        The next step may overwrite the result.
        """
        plan, frame = self._plan, self._frame
        for index in self._lengths:
            self._arguments[index] += 1
        longer = self.positions + 1
        if longer > self._room or not plan.resize(frame, self._arguments, longer):
            return None
        for index, tensor in inputs.items():
            if index in plan.entries:
                frame.hold(plan.entries[index], tensor)
        plan.execute(frame)
        self.positions = longer
        return self._result(frame)

    def close(self) -> dict[int, Tensor]:
        """The caches as they now are, by their addresses."""
        return {cache.data_ptr(): release_room(cache, self.positions) for cache in self._caches}
