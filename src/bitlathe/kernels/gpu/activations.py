# mypy: allow-untyped-decorators
"""Rotating and rounding activations, to the same bits as the reference.

Encoded rows are padded with zeros to whole blocks. Where they hold codes, their `row_terms` are a
float32 `[2, rows]`: the scales, then the sums of the codes, which offsets are multiplied by.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from bitlathe.formats import routes
from bitlathe.formats.panels import BLOCK, Panels
from bitlathe.formats.rotation import Rotation
from bitlathe.formats.routes import Route
from bitlathe.kernels.gpu.decode import nearest_integer

SMALLEST_ABSMAX = tl.constexpr(routes.SMALLEST_ABSMAX)
_TILE = 4096  # values that a program holds at once


@triton.jit
def _signs(place: tl.tensor) -> tl.tensor:
    """Those of `Rotation.gains`: folding a number onto itself leaves its parity in the last bit."""
    pairs = place & place >> 1
    for bit in tl.static_range(4):
        pairs ^= pairs >> (1 << bit)
    return 1.0 - 2.0 * (pairs & 1).to(tl.float32)


@triton.jit
def _rotate(
    values: tl.tensor,
    out: tl.tensor,
    runs: tl.tensor,
    COLUMNS: tl.constexpr,
    FIRST: tl.constexpr,
    ACROSS: tl.constexpr,
    RUN: tl.constexpr,
    RADIX: tl.constexpr,
    STEPS: tl.constexpr,
    GAIN: tl.constexpr,
    SIGNS_FIRST: tl.constexpr,
    SIGNS_LAST: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """In each row, `ACROSS` runs from column `FIRST` on."""
    own = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)[:, None]
    place = tl.arange(0, RUN)[None, :].broadcast_to(RUNS, RUN)
    offsets = own // ACROSS * COLUMNS + FIRST + own % ACROSS * RUN + place
    mixed = tl.load(values + offsets, own < runs, 0.0).to(tl.float32) * GAIN
    if SIGNS_FIRST:
        mixed *= _signs(place)
    for step in tl.static_range(STEPS):
        stride = 1 << step * (RADIX // 2)
        partner = tl.gather(mixed, place ^ stride, 1)
        if RADIX == 2:
            mixed = tl.where((place & stride) == 0, mixed + partner, partner - mixed)
        else:
            mixed = mixed + partner + tl.gather(mixed - partner, place ^ 2 * stride, 1)
    if SIGNS_LAST:
        mixed *= _signs(place)
    tl.store(out + offsets, mixed, own < runs)


def rotate(values: Tensor, rotation: Rotation, *, inverse: bool = False) -> Tensor:
    """`rotation.apply` of a contiguous tensor, in float32."""
    run, columns = rotation.run, values.shape[-1]
    spans, together = rotation.spans(columns), max(1, 1024 // run)
    if len(spans) == 1:
        out = torch.empty_like(values, dtype=torch.float32)
    else:  # neither span covers the row, so both work in place on a copy
        out = values = values.to(torch.float32, copy=True)
    signs = rotation.signed and not inverse, rotation.signed and inverse
    for span in reversed(spans) if inverse else spans:
        across = (span.stop - span.start) // run
        runs = values.numel() // columns * across
        _rotate[(triton.cdiv(runs, together),)](
            *(values, out, runs, columns, span.start, across),
            *(run, rotation.radix, len(rotation.strides), rotation.gain, *signs, together),
            enable_fp_fusion=False,
        )
    return out


@triton.jit
def _magnitudes(values: tl.tensor) -> tl.tensor:
    """As integers, which order as the floats do but put NaN on top, so a maximum keeps it."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _factors(absmax: tl.tensor, LARGEST: tl.constexpr) -> tl.tuple:
    """From values to codes and back. The latter is NaN unless the absmax is finite."""
    largest = tl.full(absmax.shape, LARGEST, tl.float32)
    floored = tl.where(absmax < SMALLEST_ABSMAX, SMALLEST_ABSMAX, absmax)
    return tl.div_rn(largest, floored), tl.div_rn(floored, largest) + (absmax - absmax)


@triton.jit
def _nearest(values: tl.tensor, FRACTION: tl.constexpr, SMALLEST: tl.constexpr) -> tl.tensor:
    """As `Float.round`, or with no fraction to integers."""
    if FRACTION is None:
        codes = nearest_integer(values)
    else:
        binade = (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        rounder = tl.maximum(binade, SMALLEST) * (1.5 * (1 << 23 - FRACTION))
        codes = values + rounder - rounder
    return codes


@triton.jit(do_not_specialize=["rows"])
def _encode(
    x: tl.tensor,
    input_range: tl.tensor,
    out: tl.tensor,
    row_terms: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    PADDED: tl.constexpr,
    LARGEST: tl.constexpr,
    GROUP: tl.constexpr,
    FRACTION: tl.constexpr,
    SMALLEST: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Writes codes and `row_terms`, or without those the values that the codes stand for."""
    own = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    span = tl.arange(0, SPAN)[None, :]
    if LARGEST is not None and GROUP is None:
        absmaxes = tl.zeros((ROWS, SPAN), tl.int32)
        for first in range(0, PADDED, SPAN):
            read = (own < rows) & (first + span < COLUMNS)
            values = tl.load(x + own * COLUMNS + first + span, read, 0.0).to(tl.float32)
            absmaxes = tl.maximum(absmaxes, _magnitudes(values))
        absmax = tl.max(absmaxes, 1, keep_dims=True).to(tl.float32, bitcast=True)
        if input_range is not None:
            absmax = tl.max(tl.abs(tl.load(input_range + tl.arange(0, 2)))) + (absmax - absmax)
        inverse, scale = _factors(absmax, LARGEST)
    sums = tl.zeros((ROWS, SPAN), tl.float32)
    for first in range(0, PADDED, SPAN):
        read = (own < rows) & (first + span < COLUMNS)
        values = tl.load(x + own * COLUMNS + first + span, read, 0.0).to(tl.float32)
        if GROUP is not None:
            groups = values.reshape(ROWS, SPAN // GROUP, GROUP)
            tops = tl.max(_magnitudes(groups), 2, keep_dims=True).to(tl.float32, bitcast=True)
            inverses, scales = _factors(tops, LARGEST)
            values = (nearest_integer(groups * inverses) * scales).reshape(ROWS, SPAN)
        elif LARGEST is not None:
            if input_range is not None:
                values = tl.minimum(tl.maximum(values, -absmax), absmax)
            values = _nearest(values * inverse, FRACTION, SMALLEST)
            sums += values
            if row_terms is None:
                values *= scale
        tl.store(out + own * PADDED + first + span, values, (own < rows) & (first + span < PADDED))
    if row_terms is not None:
        tl.store(row_terms + own, scale, own < rows)
        tl.store(row_terms + rows + own, tl.sum(sums, 1, keep_dims=True), own < rows)


def encode(
    x: Tensor, layout: Panels, buffer: Tensor, route: Route, operand: torch.dtype, *, codes: bool
) -> tuple[Tensor, Tensor | None]:
    """The rows `x` as operands for this weight, and their `row_terms` if they are to be `codes`."""
    (rows, columns), padded = x.shape, layout.blocks * BLOCK
    untouched = route.largest is None and x.dtype == operand
    if untouched and columns == padded and x.data_ptr() % 16 == 0:
        return x, None
    out = x.new_empty((rows, padded), dtype=operand)
    row_terms = x.new_empty((2, rows), dtype=torch.float32) if codes else None
    input_range = layout.extras_in(buffer)["input_range"] if layout.format.static else None
    floats = (route.floats.fraction, route.floats.smallest_normal) if route.floats else (None, None)
    span = min(triton.next_power_of_2(padded), _TILE)
    together = max(1, _TILE // 2 // span)
    _encode[(triton.cdiv(rows, together),)](
        *(x, input_range, out, row_terms, rows, columns, padded),
        *(route.largest, route.group, *floats, together, span),
        num_warps=8,
        enable_fp_fusion=False,
    )
    return out, row_terms
