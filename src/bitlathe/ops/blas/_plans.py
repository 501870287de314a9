"""Choosing and preparing a validated call, and keeping that for operands that are laid out alike.

Validating takes as long as multiplying two matrices of 200 x 200. All of it but the test for
overlap depends only on what `options_key` holds and on the layouts.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from bitlathe.compat.torch import hidden_from_dynamo
from bitlathe.dispatch import Choice, record
from bitlathe.jit.launch import team_size
from bitlathe.kernels.problems.blas import BlasCall, BlasKernel, BlasProblem, Strided
from bitlathe.kernels.problems.blas_types import Row
from bitlathe.kernels.tables.blas import TABLES
from bitlathe.ops._memo import Memo
from bitlathe.ops._operands import has_address, is_observed
from bitlathe.ops.blas._operands import from_numpy
from bitlathe.ops.blas._overlap import extent


class PreparedRoutine(NamedTuple):
    choice: Choice
    call: BlasCall
    types: Row
    extents: list[int]  # of each tensor, in bytes
    written: tuple[int, ...]
    last: tuple[torch.Size, torch.dtype]  # of the last tensor, for callers that must make it

    def suits(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the written tensors lie well clear of the others."""
        starts, extents = [*map(Tensor.data_ptr, tensors)], self.extents
        for output in self.written:
            first, stop = starts[output], starts[output] + extents[output]
            for other, start in enumerate(starts):
                if other != output and start < stop and first < start + extents[other]:
                    return False
        return True

    def run(self, tensors: Sequence[Tensor], scalars: Sequence[complex]) -> None:
        for output in self.written:  # so that autograd refuses a saved tensor that has changed
            increment_version(tensors[output])
        self.call(tensors, scalars)


_plans = Memo[PreparedRoutine]()


@hidden_from_dynamo
def outside_graph(routine: Callable[..., Any], *arguments: object) -> Any:
    """`torch.compile` breaks its graph once here, and not at each address that a routine takes."""
    return routine(*arguments)


def options_key(values: Sequence[object], *options: object) -> Hashable:
    """With the tensors' layouts, all that a plan depends on. None if it is not to be kept."""
    key = options, team_size(), torch.is_grad_enabled()
    for value in values:
        if not isinstance(value, Tensor):
            return _with_arrays(key, values)
    return key


def _with_arrays(key: Hashable, values: Sequence[Any]) -> Hashable:
    """Adds what the tensor of an array does not show."""
    if not all(type(v) is np.ndarray or isinstance(v, Tensor) for v in values):
        return None
    return key, *[type(v) is np.ndarray and (v.dtype, v.strides, v.flags.writeable) for v in values]


def recall(key: Hashable, values: Sequence[Any]) -> tuple[PreparedRoutine, list[Tensor]] | None:
    """The plan of an earlier call with this key, and the values as its tensors."""
    if key is None:
        return None
    try:
        tensors = [from_numpy(v).tensor if type(v) is np.ndarray else v for v in values]
    except (TypeError, ValueError):  # validation will say what is wrong with the array
        return None
    plan = _plans.recall(key, tensors)
    if plan is None or not plan.suits(tensors):
        return None
    record(plan.choice)
    return plan, tensors


@dataclass(frozen=True)
class Chosen:
    """The kernel that serves all instances of a batch."""

    choice: Choice
    kernel: BlasKernel
    types: Row
    keepable: bool

    def run(
        self,
        operands: Sequence[Strided],
        scalars: Sequence[complex],
        written: tuple[int, ...],
        key: Hashable,
    ) -> None:
        """With a key, keep the plan. If nothing is `written`, the last operand is a new result."""
        tensors = [operand.tensor for operand in operands]
        extents, last = [*map(extent, tensors)], (tensors[-1].shape, tensors[-1].dtype)
        plan = PreparedRoutine(
            self.choice, self.kernel(operands), self.types, extents, written, last
        )
        plan.run(tensors, scalars)
        if key is not None and self.keepable and plan.suits(tensors):
            _plans.keep(key, tensors if written else tensors[:-1], plan)


def choose(routine: str, types: Row, batch: Sequence[Sequence[Strided]]) -> Chosen:
    device, backwards, only_torch = batch[0][0].tensor.device, False, None
    for operands in batch:
        for tensor, flips in operands:
            if tensor.device != device:
                raise ValueError(f"the operands are on both {device} and {tensor.device}")
            backwards = backwards or bool(flips)
            only_torch = only_torch or _why_only_torch(tensor)
    problem = BlasProblem(routine, types, device.type, backwards, only_torch)
    choice, kernel = TABLES[routine].choose(problem)
    record(choice)
    return Chosen(choice, kernel, types, keepable=only_torch is None)


def _why_only_torch(tensor: Tensor) -> str | None:
    if tensor.requires_grad and torch.is_grad_enabled():
        return "an operand requires a gradient"
    if tensor.is_neg():
        return "an operand is a negated view"
    if is_observed():
        return "a tracer or a transform must see every operator"
    if not has_address(tensor) and tensor.numel():
        return "an operand has no memory of its own"
    return None
