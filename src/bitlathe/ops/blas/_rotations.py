"""Building rotations. Each element of the arguments, or each item of a list, is one instance."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bitlathe.dispatch import record
from bitlathe.kernels.problems.blas import BlasProblem
from bitlathe.kernels.problems.blas_types import Given, c128, f64, resolve
from bitlathe.kernels.tables.blas import ROTATION_BUILDERS
from bitlathe.ops.blas._operands import Arrays, Scalar, instances, is_list, like, operand, scalar


class Givens(NamedTuple):
    """`rot` with `c` and `s` turns (a, b) into (r, 0). `z` encodes both; for complex it is b."""

    c: Any
    s: Any
    r: Any
    z: Any


class ModifiedGivens(NamedTuple):
    """The `param` of `rotm`, and the new d1, d2 and x1."""

    param: Any
    d1: Any
    d2: Any
    x1: Any


def rotg(a: Scalar | Arrays, b: Scalar | Arrays) -> Givens:
    """The Givens rotation that zeroes b. The arguments stay as they are."""
    return Givens(*_build("rotg", a=a, b=b))


def rotmg(
    d1: Scalar | Arrays, d2: Scalar | Arrays, x1: Scalar | Arrays, y1: Scalar | Arrays
) -> ModifiedGivens:
    """The modified rotation that zeroes the second of `sqrt(d1) * x1` and `sqrt(d2) * y1`."""
    return ModifiedGivens(*_build("rotmg", d1=d1, d2=d2, x1=x1, y1=y1))


def _build(routine: str, **arguments: Any) -> list[Any]:
    """Results are of the arguments' kind: tensors, NumPy's, or Python numbers if all are those."""
    items = instances(**arguments)
    if not items:
        return [[] for _ in range(4)]
    batch = [[_typed(*named) for named in zip(arguments, values, strict=True)] for values in items]
    rows = {resolve(routine, tuple(kind for kind, _ in each)) for each in batch}
    shapes = {tensor.shape for each in batch for kind, tensor in each if not isinstance(kind, type)}
    if len(rows) > 1 or len(shapes) > 1:
        raise ValueError(f"the arguments of {routine} must agree in type and shape")
    (types,), shape = rows, next(iter(shapes), ())
    typed = [
        (v, t)
        for v, (kind, t) in zip(items[0], batch[0], strict=True)
        if not isinstance(kind, type)
    ]
    device = typed[0][1].device if typed else torch.device("cpu")
    choice, build = ROTATION_BUILDERS[routine].choose(BlasProblem(routine, types, device.type))
    record(choice)

    dtype = types[0]
    columns = [
        torch.stack(
            [
                tensor.to(device, c128 if dtype.is_complex else f64).expand(shape)
                for _, tensor in column
            ]
        )
        for column in zip(*batch, strict=True)
    ]
    results = [r.to(dtype if r.is_complex() else dtype.to_real()) for r in build(*columns)]
    if not any(map(is_list, arguments.values())):
        results = [result[0] for result in results]
    return [like(typed[0][0], result) if typed else result.tolist() for result in results]


def _typed(name: str, value: object) -> tuple[Given, Tensor]:
    if isinstance(value, Tensor | np.ndarray):
        tensor = operand(name, value, rank=0).read()
        return tensor.dtype, tensor
    kind, number = scalar(name, value)
    return kind, torch.tensor(number, dtype=c128 if isinstance(number, complex) else f64)
