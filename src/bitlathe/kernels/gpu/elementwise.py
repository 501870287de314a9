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

from bitlathe.formats.qtypes import CodeType
from bitlathe.kernels.gpu.expressions import function_of
from bitlathe.kernels.problems.elementwise import (
    Array,
    Element,
    ElementwiseCall,
    ElementwiseKernel,
    ElementwiseProblem,
    Layout,
    Shape,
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


def _is_packed(element: Element) -> bool:
    return isinstance(element, CodeType) and element.is_packed


def _whole_bytes(shape: Shape) -> Shape:
    return (*shape[:-1], shape[-1] + shape[-1] % 2)


def _strides(layout: Layout, element: Element, rank: int) -> list[int]:
    """Against the output's axes, innermost first."""
    shape, strides = layout
    if _is_packed(element) and shape:
        strides = tuple(math.prod(_whole_bytes(shape)[axis + 1 :]) for axis in range(len(shape)))
    own = [stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
    return [*reversed(own), *[0] * (rank - len(own))]


def _merged(
    sizes: Sequence[int], strides: Sequence[Sequence[int]], keep_first: bool
) -> list[list[int]]:
    """Each axis as [size, each operand's stride]. Neighbours that step as one become one."""
    axes: list[list[int]] = []
    for size, *steps in zip(sizes, *strides, strict=True):
        follows = axes and steps == [axes[-1][0] * step for step in axes[-1][1:]]
        if follows and not (keep_first and len(axes) == 1):
            axes[-1][0] *= size
        elif size > 1:
            axes.append([size, *steps])
    return axes or [[1] * (1 + len(strides))]


def _grid(array: Array) -> tuple[float, int]:
    return (1.0, 0) if array.grid is None else (array.grid.scale, array.grid.zero_point)


def _range(element: Element) -> tuple[int | None, ...]:
    if isinstance(element, CodeType):
        return element.bits, element.lowest, element.highest
    return None, None, None


def _prepare(
    problem: ElementwiseProblem, layouts: Sequence[Layout], out_shape: Shape
) -> ElementwiseCall:
    exact = tuple(out_shape) or (1,)
    sizes = _whole_bytes(exact) if _is_packed(problem.output) else exact
    steps = [_strides(layout, problem.input, len(sizes)) for layout in layouts]
    shape, *strides = zip(*_merged(sizes[::-1], steps, sizes != exact), strict=True)
    count = math.prod(shape)
    reach = max(count, *(sum(map(mul, shape, own)) for own in strides))
    index = tl.int32 if reach < 2**31 - _SPAN else tl.int64
    types = *_range(problem.input)[:2], *_range(problem.output)
    constants = function_of(problem.formula), *types, sizes != exact, index, _SPAN
    launch = _elementwise[(triton.cdiv(count, _SPAN),)]
    exactly = {"enable_fp_fusion": False, "enable_reflect_ftz": False}  # one rounding for each step

    def call(inputs: Sequence[Array], out: Array) -> None:
        operands = tuple((a.stored, own, *_grid(a)) for a, own in zip(inputs, strides, strict=True))
        with torch.cuda.device_of(out.stored):
            launch(operands, out.stored, _grid(out), shape, count, *constants, **exactly)

    return call


def build(problem: ElementwiseProblem) -> ElementwiseKernel:
    return partial(_prepare, problem)
