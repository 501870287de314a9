"""The level 1 routines that write vectors in place.

The last axis is the vector; leading axes, or a list, are the batch. `reverse` walks x from its far
end, as a negative increment does.
"""

from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from bitlathe.kernels.problems.blas import ROTM_IDENTITY, Strided
from bitlathe.kernels.problems.blas_types import SIGNATURES, Row, resolve
from bitlathe.ops.blas._operands import (
    Arrays,
    DType,
    Scalar,
    as_dtype,
    instances,
    is_list,
    operand,
    rounded,
    scalar,
    shared_types,
    vector_batch,
)
from bitlathe.ops.blas._overlap import check_disjoint
from bitlathe.ops.blas._plans import choose, options_key, outside_graph, recall

X = TypeVar("X", bound=Arrays)
Y = TypeVar("Y", bound=Arrays)

_ROTM_FLAGS = (ROTM_IDENTITY, -1, 0, 1)


def axpy(alpha: Scalar, x: Arrays, y: Y, compute: DType = None, *, reverse: bool = False) -> Y:
    """`y = alpha * x + y`. With `alpha = 0`, x is not read."""
    _update("axpy", {"x": x, "y": y}, "y", {"alpha": alpha}, compute, reverse)
    return y


def scal(alpha: Scalar, x: X, compute: DType = None) -> X:
    """`x = alpha * x`. Zero multiplies like any other number, so NaN and infinity give NaN."""
    _update("scal", {"x": x}, "x", {"alpha": alpha}, compute)
    return x


def copy(x: Arrays, y: Y, *, reverse: bool = False) -> Y:
    """`y = x`"""
    _update("copy", {"x": x, "y": y}, "y", {}, reverse=reverse)
    return y


def swap(x: X, y: Y, *, reverse: bool = False) -> tuple[X, Y]:
    """Exchange the elements of x and y."""
    _update("swap", {"x": x, "y": y}, "xy", {}, reverse=reverse)
    return x, y


def rot(
    x: X, y: Y, c: Scalar, s: Scalar, compute: DType = None, *, reverse: bool = False
) -> tuple[X, Y]:
    """`x, y = c * x + s * y, c * y - conj(s) * x`. Only the real part of `c` is used."""
    _update("rot", {"x": x, "y": y}, "xy", {"c": c, "s": s}, compute, reverse)
    return x, y


def rotm(x: X, y: Y, param: Arrays | Sequence[float], *, reverse: bool = False) -> tuple[X, Y]:
    """`x, y = h11 * x + h12 * y, h21 * x + h22 * y`

    `param` is `[flag, h11, h21, h12, h22]`, as `rotmg` makes it: one for all instances or one each.
    """
    untyped = is_list(param) and len(param) > 0 and all(isinstance(p, Real) for p in param)
    if untyped:
        param = torch.tensor(param, dtype=torch.float64, device="cpu")
    elif (is_list(x) or is_list(y)) and getattr(param, "ndim", 0) > 1:
        param = list(param)  # type: ignore[assignment,unused-ignore]
    arguments = instances(x=x, y=y, param=param)
    if batch := _checked(arguments, "xy", reverse):
        given = [[operand("param", values[-1], rank=1)] for values in arguments]
        kind = float if untyped else shared_types(["param"], given)[0]
        types = resolve("rotm", (*shared_types("xy", batch), kind))
        for operands, (each,) in zip(batch, given, strict=True):
            operands.append(_explicit(each.read(), operands[0].tensor))
        chosen = choose("rotm", types, batch)
        for operands in batch:
            if operands[0].tensor.numel():
                chosen.run(operands, (), (0, 1), key=None)
    return x, y


def _explicit(param: torch.Tensor, x: torch.Tensor) -> Strided:
    """The flag and all four entries for each instance of `x`, the implied ones filled in."""
    shape = (*x.shape[:-1], 5)
    if param.shape not in (shape, (5,)):
        raise ValueError(f"param has shape {list(param.shape)}; it must be [5] or {list(shape)}")
    flag, h11, h21, h12, h22 = param.to(x.device, torch.float64).unbind(-1)
    if not torch.isin(flag, flag.new_tensor(_ROTM_FLAGS)).all():
        raise ValueError("the flag of param, its first element, must be -2, -1, 0 or 1")
    h11, h22 = (h.masked_fill(flag == 0, 1) for h in (h11, h22))
    h21, h12 = h21.masked_fill(flag == 1, -1), h12.masked_fill(flag == 1, 1)
    return Strided(torch.stack([flag, h11, h21, h12, h22], dim=-1).expand(shape))


def _checked(
    arguments: Sequence[Sequence[object]], written: str, reverse: bool = False
) -> list[list[Strided]]:
    batch = vector_batch(arguments, written=written, reverse=reverse)
    outputs, inputs = [], []
    for operands in batch:
        for name, each in zip("xy", operands, strict=False):
            if name in written:
                outputs.append((name, each.tensor))
            elif _place(each) != _place(operands[-1]):  # `axpy(alpha, y, y)` is well defined
                inputs.append((name, each.tensor))
    check_disjoint(outputs, inputs)
    return batch


def _place(x: Strided) -> object:
    return x.tensor.data_ptr(), x.walk()


def _update(
    routine: str,
    vectors: dict[str, Any],
    written: str,
    scalars: dict[str, Scalar],
    compute: DType = None,
    reverse: bool = False,
) -> None:
    if is_dynamo_compiling():
        outside_graph(_update, routine, vectors, written, scalars, compute, reverse)
        return
    slots, values = SIGNATURES[routine].slots, [*vectors.values()]
    typed = {name: scalar(name, value) for name, value in scalars.items()}
    kinds = {name: kind for name, (kind, _) in typed.items()}

    def numbers(types: Row) -> list[complex] | None:
        """None where there is nothing to do."""
        each = [rounded(n, types[slots.index(name)], types[-1]) for name, (_, n) in typed.items()]
        return None if routine == "axpy" and each == [0] else each

    key = options_key(values, routine, compute, reverse, *kinds.values())
    if recalled := recall(key, values):
        plan, tensors = recalled
        if (factors := numbers(plan.types)) is not None:
            plan.run(tensors, factors)
    elif batch := _checked(instances(**vectors), written, reverse):
        given = dict(zip("xy", shared_types("xy", batch), strict=False), compute=as_dtype(compute))
        types = resolve(routine, tuple(map({**given, **kinds}.get, slots)))
        chosen, factors = choose(routine, types, batch), numbers(types)
        for operands in batch:
            if factors is not None and operands[0].tensor.numel():
                chosen.run(operands, factors, tuple(map("xy".index, written)), key)
