"""The micro-kernel: a few rows of activations against a few vectors of outputs."""

from collections.abc import Sequence
from functools import partial

from bitlathe.formats.panels import BLOCK
from bitlathe.jit.builder import Builder
from bitlathe.jit.types import I32
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.activations import EncodedRows
from bitlathe.kernels.cpu.operands import BlockOperands, Operands
from bitlathe.kernels.cpu.sums import Sums, fastest_sums

_UNROLLED = 4  # instructions for each sum in a loop over floats


def multiply_tile(
    v: Builder,
    rows: Sequence[EncodedRows],
    weights: Operands,
    totals: Pointer,
    first: Value,
    stop: Value,
) -> None:
    """Add columns `first` to `stop` to `totals[row][output]`. `first` starts a span.

    Column 0 overwrites the totals.
    """
    arithmetic = rows[0].arithmetic
    segment, product = arithmetic.segment, arithmetic.product
    shape = len(rows), weights.vectors, weights.lanes
    new_sums = partial(fastest_sums, v, product, *shape, run=segment)

    def end_segment(sums: Sums, column: Value) -> None:
        values = [[sums[row, i] for i in range(weights.vectors)] for row in range(len(rows))]
        flush(v, values, rows, weights, totals, column)

    def add_block(sums: Sums, codes: Sequence[Pointer], block: BlockOperands) -> None:
        if arithmetic.is_integer or not weights.in_memory:
            sums.add(codes, block, range(0, BLOCK, product.depth))
            return
        # A whole block of floats, unrolled, takes seconds to compile and runs no faster.
        steps = range(0, _UNROLLED * product.depth, product.depth)
        with v.loop(0, BLOCK, steps.stop) as part:
            sums.add([row + part for row in codes], lambda at, i: block(part + at, i), steps)

    with v.loop(first, stop, arithmetic.span) as start:
        if segment > BLOCK:
            sums = new_sums()
            with v.loop(start, v.minimum(start + segment, stop), BLOCK) as column:
                add_block(sums, [row.codes(column) for row in rows], weights.block(column))
            end_segment(sums, start)
        else:
            codes, block = [row.codes(start) for row in rows], weights.block(start)
            for within in range(0, BLOCK, segment):
                sums = new_sums()
                sums.add(codes, block, range(within, within + segment, product.depth))
                end_segment(sums, start + within)


def flush(
    v: Builder,
    sums: Sequence[Sequence[Value]],
    rows: Sequence[EncodedRows],
    weights: Operands,
    totals: Pointer,
    column: Value,
) -> None:
    """Scale `sums[row][vector]` of the segment that starts at `column`, and add to the totals."""
    arithmetic, lanes, vectors = rows[0].arithmetic, weights.lanes, range(weights.vectors)
    scalings = [weights.scaling(column, vector) for vector in vectors if arithmetic.scales_segments]
    # Clearing the totals first would queue behind the last tile's stores to the output.
    zeros = v.zeros(totals.type, len(rows) * len(vectors) * lanes)
    earlier = v.either(column.equals(0), zeros, totals)
    for index, row in enumerate(rows):
        scale_and_sum = row.scale_and_sum(column)
        scale, code_sum = scale_and_sum.load(), (scale_and_sum + 1).load()
        for vector in vectors:
            at, value = (index * len(vectors) + vector) * lanes, sums[index][vector]
            total = (earlier + at).load(lanes)
            if not arithmetic.total.is_float:
                (totals + at).store(
                    total + value + (code_sum.to(I32) if arithmetic.bias_code else 0)
                )
                continue
            value = arithmetic.product.total(value)
            if not arithmetic.is_integer:
                (totals + at).store(total + value)
                continue
            # This is exact: with byte activations every term is under 2**24.
            if arithmetic.bias_code and arithmetic.weights.offset:
                value = v.multiply_add(code_sum, -arithmetic.bias_code, value)
            elif arithmetic.bias_code:
                value += code_sum
            if arithmetic.scales_segments:
                scaling = scalings[vector]
                value *= scaling.scale
                if scaling.offset is not None:
                    value = v.multiply_add(code_sum, scaling.offset, value)
            (totals + at).store(v.multiply_add(value, scale, total))
