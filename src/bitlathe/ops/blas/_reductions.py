"""The level 1 routines that fold vectors into numbers.

The last axis is the vector. The result has the leading axes, after one for a list if there is one.
"""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from bitlathe.kernels.problems.blas import Strided
from bitlathe.kernels.problems.blas_types import SIGNATURES, resolve
from bitlathe.ops.blas._operands import (
    Arrays,
    DType,
    as_dtype,
    instances,
    is_list,
    like,
    shared_types,
    vector_batch,
)
from bitlathe.ops.blas._plans import choose, options_key, outside_graph, recall

_NO_POSITION = -1


def dot(x: Arrays, y: Arrays, compute: DType = None, *, reverse: bool = False) -> Any:
    """The sum of `x * y`. `reverse` walks x from its far end."""
    return _reduce("dot", {"x": x, "y": y}, compute, reverse)


def dotc(x: Arrays, y: Arrays, compute: DType = None, *, reverse: bool = False) -> Any:
    """The sum of `conj(x) * y`. `reverse` walks x from its far end."""
    return _reduce("dotc", {"x": x, "y": y}, compute, reverse)


def nrm2(x: Arrays, compute: DType = None) -> Any:
    """The Euclidean norm. Nothing overflows or underflows on the way to it."""
    return _reduce("nrm2", {"x": x}, compute)


def asum(x: Arrays) -> Any:
    """The sum of `abs(x.real) + abs(x.imag)`."""
    return _reduce("asum", {"x": x})


def iamax(x: Arrays) -> Any:
    """The first position, from 0, of the largest `abs(x.real) + abs(x.imag)`; -1 if x is empty."""
    return _reduce("iamax", {"x": x})


def iamin(x: Arrays) -> Any:
    """The first position, from 0, of the smallest `abs(x.real) + abs(x.imag)`; -1 if x is empty."""
    return _reduce("iamin", {"x": x})


def _reduce(
    routine: str, vectors: dict[str, Arrays], compute: DType = None, reverse: bool = False
) -> Any:
    if is_dynamo_compiling():
        return outside_graph(_reduce, routine, vectors, compute, reverse)
    values = [*vectors.values()]
    key = options_key(values, routine, compute, reverse)
    if recalled := recall(key, values):
        plan, tensors = recalled
        result = tensors[0].new_empty(plan.last[0], dtype=plan.last[1])
        plan.run([*tensors, result], ())
        return like(values[0], result.squeeze(-1))

    slots = SIGNATURES[routine].slots
    is_position = "result" not in slots
    arguments = instances(**vectors)
    batch = vector_batch(arguments, reverse=reverse)
    if not batch:
        return torch.empty(0, dtype=torch.int64 if is_position else None)
    if len({operands[0].tensor.shape[:-1] for operands in batch}) > 1:
        raise ValueError("the items of a list must have the same leading axes")
    given = dict(zip("xy", shared_types("xy", batch), strict=False), compute=as_dtype(compute))
    types = resolve(routine, tuple(map(given.get, slots)))
    dtype = torch.int64 if is_position else types[slots.index("result")]
    chosen = choose(routine, types, batch)
    results = []
    for operands in batch:
        x = operands[0].tensor
        result = x.new_full((*x.shape[:-1], 1), _NO_POSITION if is_position else 0, dtype=dtype)
        if x.numel():
            chosen.run([*operands, Strided(result)], (), (), key)
        results.append(result.squeeze(-1))
    listed = any(map(is_list, values))
    return like(arguments[0][0], torch.stack(results) if listed else results[0])
