"""The processes that `torchrun` has started for one job, or this process alone."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class Workers:
    rank: int = 0
    count: int = 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def each(self, task: Callable[[], T]) -> list[T]:
        """Every worker runs its task and gets all the results. If one fails, they all raise."""
        if self.count == 1:
            return [task()]
        try:
            result = task()
        except Exception as error:
            self._gather((None, (isinstance(error, ValueError), str(error))))
            raise
        outcomes = self._gather((result, None))
        for rank, (_, failure) in enumerate(outcomes):
            if failure:
                bad_input, message = failure
                raise (ValueError if bad_input else OSError)(f"worker {rank} failed: {message}")
        return [result for result, _ in outcomes]

    def leader(self, task: Callable[[], T]) -> T:
        """Only the leader runs the task, and every worker gets the result."""
        results: list[Any] = self.each(task if self.is_leader else lambda: None)
        result: T = results[0]
        return result

    def _gather(self, outcome: object) -> list[Any]:
        outcomes = [None] * self.count
        try:
            dist.all_gather_object(outcomes, outcome)
        except RuntimeError as error:
            raise ConnectionError(
                f"another worker has died or cannot be reached; run again to resume ({error})"
            ) from error
        return outcomes


@contextmanager
def join_workers() -> Iterator[Workers]:
    if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Workers()
        return
    dist.init_process_group("gloo")  # they quantize on CPUs, and exchange only short messages
    try:
        yield Workers(dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
