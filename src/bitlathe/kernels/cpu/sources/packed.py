"""Quantized weights in panels, as a source for the matmul."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from bitlathe.formats.panels import LINE, PANEL
from bitlathe.jit.sizes import ceil_div
from bitlathe.jit.types import U8
from bitlathe.jit.values import Value
from bitlathe.kernels.cpu.activations import EncodedRows, encode_row, read_blocks
from bitlathe.kernels.cpu.decode import PackedMatrix
from bitlathe.kernels.cpu.operands import NEAR, Decoded, Prefetching, Staged
from bitlathe.kernels.cpu.products import Arithmetic
from bitlathe.kernels.cpu.refinements import expand, fetch_expansion
from bitlathe.kernels.cpu.sources.source import Correction
from bitlathe.kernels.cpu.strided_matrix import StridedMatrix

_LONG_PANEL, _LARGE_MATRIX = 48 << 10, 2 << 20  # bytes


class PackedStripe:
    def __init__(self, arithmetic: Arithmetic, weights: PackedMatrix, first: Value) -> None:
        self._v = v = first.builder
        self._weights, self._first, self._tile = weights, first, arithmetic.tile(v.target)
        self._decoded = Decoded(arithmetic, weights.strips(v, first // PANEL, self._tile.columns))
        self._upcoming = v.variable(self._decoded.strips[-1].lines.address & -LINE)
        self._upcoming.value += weights.panel_bytes
        # Codes that need no decoding are read from their panels, but a matrix unit wants a stage.
        is_direct = arithmetic.product.takes_stored_codes(weights.format)
        self._stays_in_place = is_direct and v.target.matrix_unit is None
        self._scale = None
        if arithmetic.scales_last:
            scalings = (self._decoded.scaling(v.index(0), i) for i in range(self._decoded.vectors))
            self._scale = v.join([scaling.scale for scaling in scalings])

    def streamed(self, rows: Value, *, reads_ahead: bool) -> Decoded:
        """The processor's own prefetcher suits long panels, and tiles with little arithmetic.

        Otherwise it is better to ask for a whole stripe in advance. That wastes a stripe at the end
        of each thread's run, which for one row only a large matrix can afford. A panel's scaling is
        always too short for the processor to follow.
        """
        weights, panel_bytes = self._weights, self._weights.panel_bytes
        if weights.format.rank and reads_ahead:
            fetch_expansion(self._v, weights, self._first)
        is_busy = rows > 2
        if weights.format.number.bits < 8:
            is_busy |= weights.panels * panel_bytes >= _LARGE_MATRIX
        panels = self._tile.columns // PANEL
        is_far = is_busy & (panel_bytes <= _LONG_PANEL)
        ahead = self._v.select(is_far, panel_bytes * panels, NEAR)
        if not reads_ahead:
            return replace(self._decoded, ahead=None)
        return replace(self._decoded, ahead=ahead, scaling_ahead=weights.padded_columns * panels)

    def fill(self, staged: Staged, stop: Value) -> None:
        if not self._stays_in_place:
            staged.fill(self._v, self._decoded, stop)

    def fetching(self, staged: Staged, stop: Value, first: Value, rows: Value) -> Prefetching:
        """The tiles fetch the next stripe between them, at an even pace.

        A block of a stripe has a line for each bit and panel, and is read once by each tile.
        """
        lines = self._weights.format.number.bits * self._tile.columns // PANEL
        share = ceil_div(self._v.index(lines), self._v.maximum(rows // self._tile.rows, 1))
        operands = replace(self._decoded, ahead=None) if self._stays_in_place else staged
        return Prefetching(operands, self._upcoming, share)

    def correction(self, rows: Callable[[], Sequence[EncodedRows]]) -> Correction:
        outputs, low_rank = self._tile.columns, None
        if self._weights.format.rank:
            projections = [row.projection() for row in rows()]
            low_rank = expand(self._v, self._weights, projections, self._first, outputs)

        def correct(row: Value, totals: Value) -> Value:
            if self._scale is not None:
                totals *= self._scale
            if low_rank is not None:
                totals += (low_rank + row * outputs).load(outputs)
            return totals

        return correct


@dataclass(frozen=True)
class Packed:
    """Of its matrices only the start and the sizes count. The rows of `x` must be contiguous."""

    type = U8

    def stripe(self, arithmetic: Arithmetic, weights: StridedMatrix, first: Value) -> PackedStripe:
        return PackedStripe(arithmetic, _in_panels(arithmetic, weights), first)

    def encode(self, x: StridedMatrix, encoded: EncodedRows, weights: StridedMatrix) -> None:
        v, matrix = x.start.builder, _in_panels(encoded.arithmetic, weights)
        with v.loop(x.rows) as row:
            encode_row(v, read_blocks(x.at(row, 0), x.columns), encoded.from_row(row), matrix)


PACKED = Packed()


def _in_panels(arithmetic: Arithmetic, weights: StridedMatrix) -> PackedMatrix:
    return PackedMatrix(arithmetic.weights, weights.start, weights.rows, weights.columns)
