"""Choosing and preparing a validated call, and keeping that for operands that are laid out alike.

Validating takes as long as multiplying two matrices of 200 x 200. All of it but the test for
overlap depends only on what `layout_key` holds.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bitlathe.dispatch import ISA_LIMIT, Choice, record
from bitlathe.jit.launch import team_size
from bitlathe.kernels.problems.blas import BlasCall, BlasKernel, BlasProblem, Strided
from bitlathe.kernels.problems.blas_types import Row
from bitlathe.kernels.tables.blas import TABLES
from bitlathe.ops._operands import is_observed
from bitlathe.ops.blas._operands import from_numpy
from bitlathe.ops.blas._overlap import extent

_REMEMBERED_PLANS = 1024


class Plan(NamedTuple):
    choice: Choice
    call: BlasCall
    types: Row
    extents: list[int]  # of each tensor, in bytes
    written: tuple[int, ...]
    last: tuple[torch.Size, torch.dtype]  # of the last tensor, for callers that must make it

    def suits(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the written tensors lie well clear of the others."""
        starts, extents = [tensor.data_ptr() for tensor in tensors], self.extents
        for output in self.written:
            first, stop = starts[output], starts[output] + extents[output]
            for other, start in enumerate(starts):
                if other != output and start < stop and first < start + extents[other]:
                    return False
        return True

    def run(self, tensors: Sequence[Tensor], scalars: Sequence[complex]) -> None:
        for output in self.written:  # so that autograd refuses a saved tensor that has changed
            torch.autograd.graph.increment_version(tensors[output])
        self.call(tensors, scalars)


_plans: dict[Hashable, Plan] = {}


def layout_key(values: Sequence[Any], *options: object) -> Hashable:
    """None unless all are NumPy arrays or ordinary tensors on the CPU, and nothing traces them."""
    if is_observed():
        return None
    key: list[object] = [options, ISA_LIMIT.get(), team_size(), torch.is_inference_mode_enabled()]
    for t in values:
        if type(t) is np.ndarray:
            key += t.dtype, t.shape, t.strides, t.flags.writeable
        elif (
            type(t) in (Tensor, torch.nn.Parameter)
            and not (t.requires_grad and torch.is_grad_enabled())
            and t.is_cpu
            and t.layout == torch.strided
            and not t.is_nested
            and _has_address(t)
        ):
            key += t.dtype, t.shape, t.stride(), t.is_conj(), t.is_neg(), t.is_inference()
        else:
            return None
    return tuple(key)


def _has_address(tensor: Tensor) -> bool:
    """Without memory, the address of a view is only its offset."""
    return tensor.data_ptr() != tensor.storage_offset() * tensor.itemsize


def recall(key: Hashable, values: Sequence[Any]) -> tuple[Plan, list[Tensor]] | None:
    """The plan of an earlier call with this key, and the values as its tensors."""
    plan = _plans.get(key)
    if plan is None:
        return None
    tensors = [from_numpy(v).tensor if type(v) is np.ndarray else v for v in values]
    if not plan.suits(tensors):
        return None
    record(plan.choice)
    return plan, tensors


@dataclass(frozen=True)
class Chosen:
    """The kernel that serves all instances of a batch."""

    choice: Choice
    kernel: BlasKernel
    types: Row

    def run(
        self,
        operands: Sequence[Strided],
        scalars: Sequence[complex],
        written: tuple[int, ...],
        key: Hashable,
    ) -> None:
        """With a key, keep the plan."""
        tensors = [operand.tensor for operand in operands]
        last = tensors[-1].shape, tensors[-1].dtype
        plan = Plan(
            self.choice,
            self.kernel(operands),
            self.types,
            [*map(extent, tensors)],
            written,
            last,
        )
        plan.run(tensors, scalars)
        if key is not None and plan.suits(tensors):
            if len(_plans) >= _REMEMBERED_PLANS:
                _plans.clear()
            _plans[key] = plan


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
    return Chosen(choice, kernel, types)


def _why_only_torch(tensor: Tensor) -> str | None:
    if tensor.requires_grad and torch.is_grad_enabled():
        return "an operand requires a gradient"
    if tensor.is_neg():
        return "an operand is a negated view"
    if is_observed():
        return "a tracer or a transform must see every operator"
    if not _has_address(tensor) and tensor.numel():
        return "an operand has no memory of its own"
    return None
