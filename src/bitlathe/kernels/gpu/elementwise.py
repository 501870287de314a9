# mypy: allow-untyped-decorators
"""One kernel for every elementwise mode: read and decode, apply the formula, encode and write.

Places count elements, so those of packed codes count nibbles. An *operand* is the tuple (stored
tensor, strides, scale, zero point).
"""

import math
from collections.abc import Sequence
from functools import partial
from operator import mul

import torch
import triton
import triton.language as tl
from torch import Tensor

from bitlathe.formats.qtypes import CodeType, Grid
from bitlathe.kernels.axes import Axis, merged_axes
from bitlathe.kernels.gpu.expressions import function_of
from bitlathe.kernels.problems.elementwise import (
    Element,
    ElementwiseCall,
    ElementwiseKernel,
    ElementwiseProblem,
    Grids,
    Layout,
    Shape,
    is_packed,
)

_SPAN = 2048  # outputs for each program


@triton.jit
def _read(
    operand: tl.tuple,
    index: tl.tensor,
    shape: tl.tuple,
    inside: tl.tensor,
    BITS: tl.constexpr,
    FLOOR: tl.constexpr,
) -> tl.tensor:
    """Plain values have no `BITS`, nor a lowest code `FLOOR`. Axes are listed innermost first."""
    stored, strides, scale, zero_point = operand
    place = tl.zeros_like(index)
    for axis in tl.static_range(len(shape) - 1):
        place += index % shape[axis] * strides[axis]
        index //= shape[axis]
    place += index * strides[len(shape) - 1]
    if BITS == 4:
        values = tl.load(stored + place // 2, inside, 0).to(tl.int32) >> place % 2 * 4 & 15
        if FLOOR < 0:
            values = (values ^ 8) - 8
    else:
        values = tl.load(stored + place, inside, 0)
    if BITS is not None:
        values = (values.to(tl.int32) - zero_point).to(tl.float32) * scale
    elif values.dtype.is_floating():
        values = values.to(tl.float32)
    else:
        values = values.to(tl.int32)
    return values


@triton.jit
def _encode(
    values: tl.tensor,
    scale: tl.tensor,
    zero_point: tl.tensor,
    LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr,
) -> tl.tensor:
    """Ties go away from zero, and NaN to the lowest code."""
    scaled = tl.div_rn(values, tl.full(values.shape, 1.0, tl.float32) * scale)
    whole = tl.floor(tl.abs(scaled) + (0.5 - 2.0**-25))  # a whole half would carry 0.49999997 to 1
    codes = tl.where(scaled < 0, -whole, whole) + zero_point
    return tl.minimum(tl.where(codes > LOWEST * 1.0, codes, LOWEST * 1.0), HIGHEST * 1.0)


@triton.jit
def _elementwise(
    operands: tl.tuple,
    out: tl.tensor,
    grid: tl.tuple,
    shape: tl.tuple,
    count: tl.tensor,
    FORMULA: tl.constexpr,
    BITS: tl.constexpr,
    FLOOR: tl.constexpr,
    OUT_BITS: tl.constexpr,
    LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr,
    PADDED: tl.constexpr,
    INDEX: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """If `PADDED`, the last place of each innermost run only fills up a byte."""
    first = tl.program_id(0).to(INDEX) * SPAN
    index = first + tl.arange(0, SPAN)
    inside = index < count
    if PADDED:
        inside &= index % shape[0] != shape[0] - 1
    x = _read(operands[0], index, shape, inside, BITS, FLOOR)
    y = _read(operands[1], index, shape, inside, BITS, FLOOR) if len(operands) > 1 else x
    z = _read(operands[2], index, shape, inside, BITS, FLOOR) if len(operands) > 2 else x
    results = FORMULA(x, y, z)
    if OUT_BITS is not None:
        results = _encode(results, grid[0], grid[1], LOWEST, HIGHEST).to(tl.int32)
    if OUT_BITS == 4:
        even, odd = tl.where(inside, results & 15, 0).reshape(SPAN // 2, 2).split()
        pairs = first // 2 + tl.arange(0, SPAN // 2)
        tl.store(out + pairs, even | odd << 4, pairs * 2 < count)
    else:
        tl.store(out + index, results, inside)


def _axes(layouts: Sequence[Layout], shape: Shape, padded: bool) -> list[Axis]:
    """Innermost first. A `padded` run gains a place, and so merges with no other axis."""
    strides = [layout.stretched(len(shape)) for layout in layouts]
    if not padded:
        return merged_axes(shape, *strides) or [Axis(1, (1,) * len(strides))]
    innermost = Axis(shape[-1] + 1, tuple(own[-1] for own in strides))
    return [innermost, *merged_axes(shape[:-1], *(own[:-1] for own in strides))]


def _scaling(grid: Grid | None) -> tuple[float, int]:
    return (1.0, 0) if grid is None else (grid.scale, grid.zero_point)


def _range(element: Element) -> tuple[int | None, ...]:
    if isinstance(element, CodeType):
        return element.bits, element.lowest, element.highest
    return None, None, None


def _prepare(
    problem: ElementwiseProblem, layouts: Sequence[Layout], out_shape: Shape
) -> ElementwiseCall:
    out_shape = out_shape or (1,)
    padded = is_packed(problem.output) and out_shape[-1] % 2 == 1
    shape, steps = zip(*_axes(layouts, out_shape, padded), strict=True)
    strides = list(zip(*steps, strict=True))
    count = math.prod(shape)
    reach = max(count, *(sum(map(mul, shape, own)) for own in strides))
    index = tl.int32 if reach < 2**31 - _SPAN else tl.int64
    types = *_range(problem.input)[:2], *_range(problem.output)
    constants = function_of(problem.formula), *types, padded, index, _SPAN
    launch = _elementwise[(triton.cdiv(count, _SPAN),)]
    exactly = {"enable_fp_fusion": False, "enable_reflect_ftz": False}  # one rounding for each step

    def call(inputs: Sequence[Tensor], out: Tensor, grids: Grids) -> None:
        *scalings, wanted = map(_scaling, grids or [None] * (len(inputs) + 1))
        operands = tuple(
            (x, own, *scaling) for x, own, scaling in zip(inputs, strides, scalings, strict=True)
        )
        with torch.cuda.device_of(out):
            launch(operands, out, wanted, shape, count, *constants, **exactly)

    return call


def build(problem: ElementwiseProblem) -> ElementwiseKernel:
    return partial(_prepare, problem)
