# mypy: allow-untyped-decorators
"""Convolutions, plain and transposed: each patch is a row of the linear layer's product.

A route that leaves activations untouched needs no patches. Its filter is decoded, which is little
work beside the image's, and torch's convolution does the rest.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from bitlathe.formats.filters import as_filter
from bitlathe.formats.panels import Panels
from bitlathe.kernels.gpu import linear, slabs
from bitlathe.kernels.gpu.lookup import run_lookup
from bitlathe.kernels.gpu.products import Product
from bitlathe.kernels.problems.conv import ConvKernel, ConvProblem
from bitlathe.kernels.problems.geometry import Geometry

_GATHERED_AT_ONCE = 1 << 26  # elements of patches
_ROWS, _COLUMNS = 32, 64


@triton.jit
def _source(
    output: tl.tensor, tap: tl.tensor, axis: tl.tuple, MODE: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tl.tuple:
    """Along one axis, the input that an output's tap reads, and whether there is one."""
    size, _, _, stride, dilation, padding, _ = axis
    if TRANSPOSED:
        spread = output + padding - tap * dilation
        place = spread // stride
        present = (spread >= 0) & (spread % stride == 0) & (place < size)
    else:
        place = output * stride + tap * dilation - padding
        if MODE == "reflect":
            place = size - 1 - tl.abs(size - 1 - tl.abs(place))
        elif MODE == "replicate":
            place = tl.minimum(tl.maximum(place, 0), size - 1)
        elif MODE == "circular":
            place = (place + size) % size
        present = (place >= 0) & (place < size)
    return place, present


@triton.jit(do_not_specialize=["first", "rows"])
def _gather(
    x: tl.tensor,
    sample_stride: tl.tensor,
    channel_stride: tl.tensor,
    axes: tl.tuple,
    patches: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    LENGTH: tl.constexpr,
    MODE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`axes` holds the fields of each `Axis` and its stride in `x`, innermost first."""
    across: tl.constexpr = (LENGTH + COLUMNS - 1) // COLUMNS
    own = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (own < rows) & (columns < LENGTH)
    outputs, taps, present = first + own, columns // INPUTS, inside
    places = (columns % INPUTS).to(tl.int64) * channel_stride
    for index in tl.static_range(len(axes)):
        axis = axes[index]
        output = (outputs % axis[1]).to(tl.int32)
        place, found = _source(output, taps % axis[2], axis, MODE, TRANSPOSED)
        places, present = places + place.to(tl.int64) * axis[6], present & found
        outputs, taps = outputs // axis[1], taps // axis[2]
    values = tl.load(x + outputs * sample_stride + places, present, 0.0)
    tl.store(patches + own * LENGTH + columns, values, inside)


def _patches(x: Tensor, geometry: Geometry, first: int, rows: int) -> Tensor:
    """Those of one group's channels, counted over samples and then outputs."""
    patches = x.new_empty((rows, geometry.columns))
    axes = tuple(
        (a.size, a.outputs, a.taps, a.stride, a.dilation, a.padding, step)
        for a, step in zip(geometry.axes, x.stride()[2:], strict=True)
    )
    _gather[(triton.cdiv(rows, _ROWS) * triton.cdiv(geometry.columns, _COLUMNS),)](
        *(x, x.stride(0), x.stride(1), axes[::-1], patches, first, rows),
        *(geometry.inputs, geometry.columns, geometry.padding_mode, geometry.transposed),
        *(_ROWS, _COLUMNS),
        enable_fp_fusion=False,  # Triton warns when this is left open
    )
    return patches


def _by_patches(
    geometry: Geometry,
    layer: linear.Linear,
    x: Tensor,
    buffer: Tensor,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    wanted = out.movedim(1, -1)
    results = wanted if wanted.is_contiguous() else out.new_empty(wanted.shape)
    rows, step = results.view(-1, out.shape[1]), max(1, _GATHERED_AT_ONCE // geometry.columns)
    with torch.cuda.device_of(x):
        for group, channels in enumerate(x.split(geometry.inputs, 1)):
            own = slice(group * geometry.outputs, (group + 1) * geometry.outputs)
            shift = None if bias is None else bias[own]
            for first in range(0, len(rows), step):
                part = rows[first : first + step, own]
                patches = _patches(channels, geometry, first, len(part))
                layer.run(patches, buffer, shift, part, own.start)
    if results is not wanted:
        wanted.copy_(results)


def _by_float_filter(
    geometry: Geometry, layout: Panels, x: Tensor, buffer: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    matrix = x.new_empty(layout.shape)
    run_lookup(layout, buffer, None, matrix)
    weight = as_filter(matrix, geometry.filter, geometry.groups, geometry.transposed)
    padding, extra = [axis.padding for axis in geometry.axes], [0] * len(geometry.axes)
    if geometry.transposed:
        extra = [
            a.outputs + 2 * a.padding - (a.size - 1) * a.stride - a.reach for a in geometry.axes
        ]
    else:
        after = [(a.outputs - 1) * a.stride + a.reach - a.padding - a.size for a in geometry.axes]
        if geometry.padding_mode != "zeros" or not _is_even(geometry):
            edges = [n for pair in zip(padding[::-1], after[::-1], strict=True) for n in pair]
            mode = geometry.padding_mode.replace("zeros", "constant")
            x, padding = pad(x, [max(edge, 0) for edge in edges], mode), extra
    settings = geometry.stride, padding, geometry.dilation, geometry.transposed, extra
    out.copy_(torch.convolution(x, weight, bias, *settings, geometry.groups))


def _is_even(geometry: Geometry) -> bool:
    """Whether as much padding after as before gives these outputs."""
    return all(
        (axis.size + 2 * axis.padding - axis.reach) // axis.stride + 1 == axis.outputs
        for axis in geometry.axes
    )


def build(product: Product | None, multiply: str | None, problem: ConvProblem) -> ConvKernel:
    """`multiply` names a function of `slabs.py`, or is None for torch's convolution."""
    geometry = problem.geometry
    layout = Panels(problem.weights, (geometry.groups * geometry.outputs, geometry.columns))
    if multiply is None:
        return partial(_by_float_filter, geometry, layout)
    layer = linear.Linear(layout, problem.route, problem.dtype, product, getattr(slabs, multiply))
    return partial(_by_patches, geometry, layer)
