"""The general matrix product."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from torch.compiler import is_dynamo_compiling

from bitlathe.formats.names import dtype_name
from bitlathe.kernels.problems.blas import Strided
from bitlathe.kernels.problems.blas_types import Given, resolve
from bitlathe.ops.blas._operands import (
    Arrays,
    DType,
    Scalar,
    as_dtype,
    instances,
    is_list,
    like,
    operand,
    rounded,
    scalar,
    shared_types,
)
from bitlathe.ops.blas._overlap import check_disjoint
from bitlathe.ops.blas._plans import choose, options_key, outside_graph, recall


def gemm(
    a: Arrays,
    b: Arrays,
    c: Arrays | None = None,
    alpha: Scalar = 1,
    beta: Scalar = 0,
    compute: DType = None,
    out_dtype: DType = None,
) -> Any:
    """`c = alpha * a @ b + beta * c`, in place. Returns `c`, or without one a new result.

    Pass `a.mT` or `a.mH` for a transposed operand. Leading axes, which broadcast, or lists are the
    batch. With `beta = 0`, c is not read; with `alpha = 0`, a and b are not.
    """
    if is_dynamo_compiling():
        return outside_graph(gemm, a, b, c, alpha, beta, compute, out_dtype)
    first, second = scalar("alpha", alpha), scalar("beta", beta)
    kinds, numbers = (first[0], second[0]), (first[1], second[1])
    if c is None and numbers[1] != 0:
        raise ValueError("beta is not 0, but there is no c for it to scale")
    values = [a, b] if c is None else [a, b, c]
    key = options_key(values, "gemm", kinds, compute, out_dtype)
    if recalled := recall(key, values):
        plan, tensors = recalled
        working = plan.types[-1]
        scalars = rounded(numbers[0], working, working), rounded(numbers[1], working, working)
        if scalars[0] != 0:
            if c is None:
                tensors.append(tensors[0].new_empty(*plan.last[0], dtype=plan.last[1]))
            plan.run(tensors, scalars)
            return like(a, tensors[2]) if c is None else c
    return _validated_gemm(a, b, c, kinds, numbers, compute, out_dtype, key)


def _validated_gemm(
    a: Arrays,
    b: Arrays,
    c: Arrays | None,
    kinds: Sequence[Given],
    numbers: Sequence[complex],
    compute: DType,
    out_dtype: DType,
    key: Hashable,
) -> Any:
    arguments = instances(a=a, b=b, c=c)
    if not arguments:
        return c if c is not None else []
    batch = [
        [
            operand(name, value, rank=2, written=name == "c")
            for name, value in zip("ab" if c is None else "abc", values, strict=False)
        ]
        for values in arguments
    ]
    shapes = [_result_shape(*operands) for operands in batch]
    a_type, b_type, *held = shared_types("abc", batch)
    wanted = as_dtype(out_dtype)
    if held and wanted not in (None, held[0]):
        raise ValueError(f"out_dtype is {dtype_name(wanted)}, but c is {dtype_name(held[0])}")
    types = resolve(
        "gemm", (a_type, b_type, held[0] if held else wanted, *kinds, as_dtype(compute))
    )
    scalars = [rounded(number, types[-1], types[-1]) for number in numbers]
    if c is not None:
        check_disjoint(
            [("c", operands[2].tensor) for operands in batch],
            [(name, operands[i].tensor) for operands in batch for i, name in enumerate("ab")],
        )

    chosen, results = choose("gemm", types, batch), []
    for (left, right, *given), shape in zip(batch, shapes, strict=True):
        out = given[0] if given else Strided(left.tensor.new_empty(shape, dtype=types[2]))
        factors = scalars
        if scalars[0] == 0 or left.tensor.shape[-1] == 0:  # an empty sum, which reads nothing
            left, right = Strided(left.tensor[..., :0]), Strided(right.tensor[..., :0, :])
            factors, key = [0, scalars[1]], None
        if left.tensor.shape[:-2] != right.tensor.shape[:-2]:
            left, right, key = _expanded(left, shape), _expanded(right, shape), None
        if out.tensor.numel():
            chosen.run([left, right, out], factors, (2,) if given else (), key)
        results.append(out.tensor)
    if c is not None:
        return c
    made = [like(values[0], result) for values, result in zip(arguments, results, strict=True)]
    return made if is_list(a) or is_list(b) else made[0]


def _result_shape(a: Strided, b: Strided, c: Strided | None = None) -> tuple[int, ...]:
    left, right = a.tensor.shape, b.tensor.shape
    if left[-1] != right[-2]:
        raise ValueError(
            f"a has shape {list(left)} and b {list(right)}: "
            f"{left[-1]} columns against {right[-2]} rows"
        )
    leading: tuple[int, ...] = left[:-2]
    if leading != right[:-2]:
        try:
            leading = np.broadcast_shapes(leading, right[:-2])
        except ValueError:
            raise ValueError(
                f"a has shape {list(left)} and b {list(right)}: their batch axes do not match"
            ) from None
    shape = (*leading, left[-2], right[-1])
    if c is not None and c.tensor.shape != shape:
        raise ValueError(f"c has shape {list(c.tensor.shape)}; it must be {list(shape)}")
    return shape


def _expanded(matrix: Strided, result: tuple[int, ...]) -> Strided:
    return Strided(matrix.tensor.expand(*result[:-2], -1, -1), matrix.flips)
