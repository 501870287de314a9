"""Byte filters, two lines of output at a time, with up to a quarter fewer multiplications.

Take two rows `g0` and `g1` of the filter that are a stride apart, and the input lines `d0`, `d1`
and `d2` that they meet. Karatsuba's identity gives both outputs from three products, not four:

    upper = g0 * d0 + g1 * d1 = g0 * (d0 + d1) - (g0 - g1) * d1
    lower = g0 * d1 + g1 * d2 = g1 * (d1 + d2) + (g0 - g1) * d1

Words hold these sums and differences of bytes, so the result is exact.
"""

from dataclasses import dataclass, replace

from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.conv.direct import Direct, Term
from bitlathe.kernels.cpu.conv.frame import Box, dot, loops
from bitlathe.kernels.cpu.conv.tiling import CHUNK, Tiling
from bitlathe.kernels.cpu.conv.window import Window
from bitlathe.kernels.cpu.matmul import Put
from bitlathe.kernels.problems.geometry import Geometry


def pays_in_pairs(geometry: Geometry) -> bool:
    """Whether it saves a fifth of many products. Less does not pay for the extra work."""
    (height, width), (down, right) = geometry.filter, geometry.stride
    return (
        max(geometry.dilation) == 1
        and height >= 5
        and width >= right
        and 5 * len(_pairs(height, down)) >= 2 * height
    )


def _pairs(rows: int, stride: int) -> dict[int, int]:
    return {row: row + stride for row in range(rows - stride) if row // stride % 2 == 0}


@dataclass(frozen=True)
class Paired(Direct):
    """The steps are those that both lines share, then the upper one's, then the lower one's."""

    def _tiling(self, geometry: Geometry) -> Tiling:
        tiling = super()._tiling(geometry)
        return replace(tiling, unit=2, pixels=2 * tiling.pixels)

    def _terms(self, tiling: Tiling) -> list[Term]:
        starts, summed = self._runs(tiling), tiling.window_size
        pairs = _pairs(len(starts), tiling.geometry.stride[0])
        alone = [row for row in range(len(starts)) if row not in (*pairs, *pairs.values())]
        next_line = tiling.cuts[2].output_pitch * tiling.pitches[2]
        return [
            *(Term(starts[g1], (g0, g1)) for g0, g1 in pairs.items()),
            *(Term(starts[row] + summed, (row, None)) for row in pairs),
            *(Term(starts[row], (row, None)) for row in alone),
            *(Term(starts[row] + summed, (row, None)) for row in pairs.values()),
            *(Term(starts[row] + next_line, (row, None)) for row in alone),
        ]

    def _fill(self, window: Window, first: Value) -> None:
        """The sums of neighbouring lines follow the window, in the room that words leave there."""
        super()._fill(window, first)
        frame, lanes = window.frame, 2 * CHUNK
        size, next_line = frame.own.window_size, frame.pitches[2]
        with frame.v.loop(0, size - next_line, lanes) as place:
            upper = window.start + place
            (upper + size).store(upper.load(lanes) + (upper + next_line).load(lanes))

    def _multiply(self, window: Window, weights: Pointer, box: Box, put: Put) -> None:
        frame, v, (tall, wide) = window.frame, window.frame.v, self._tile(window.frame.v.target)
        (_, _, height, width), shared = box.lengths, frame.own.shared_steps
        own = (frame.own.step_count - shared) >> 1
        with loops(v, box.lengths, (1, 1, 2, tall)) as indices:
            sample, _, y, x = indices
            corner = window.start + dot(indices, frame.pitches)
            count = v.minimum(width - x, tall)
            pixels = [corner + v.minimum(count - 1, row) * frame.pitches[3] for row in range(tall)]
            common = self._sum(frame, pixels, weights, v.index(0), shared)
            with v.loop(v.minimum(height - y, 2)) as line:
                totals = self._sum(frame, pixels, weights, shared + line * own, own)
                first = (sample * height + y + line) * width + x
                with v.loop(count) as row:
                    mine, both = ((sums + row * wide).load(wide) for sums in (totals, common))
                    put(first + row, v.select(line.equals(0), mine - both, mine + both))
