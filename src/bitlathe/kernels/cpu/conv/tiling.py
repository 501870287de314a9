"""Cutting a convolution into boxes, and telling a kernel about them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from bitlathe.jit.scratch import ALIGNMENT
from bitlathe.jit.sizes import ceil_div
from bitlathe.jit.types import F32, I64
from bitlathe.kernels.cpu.conv.slots import AXES, Axis, Common, Region
from bitlathe.kernels.problems.geometry import PADDING_MODES, Geometry, Sweep

CHUNK = 8  # channels, and pixels, that are moved or transposed at once
_WIDEST_BOX = 64  # pixels, where neighbouring lines share inputs

# How an image's channels lie: in blocks of this many, `[N, C / block, *space, block]`, so that 1
# is torch's usual order. None is channels-last.
ChannelBlock = int | None


@dataclass(frozen=True)
class Cut:
    """A sweep in nearly equal boxes of whole `unit`s, and a window's extent along that axis.

    A window holds `runs` runs of `run` inputs. Usually one run has all that a box reads. Where
    stride or dilation would leave most of it unused, each tap has a run of its own.
    """

    sweep: Sweep
    boxes: int
    unit: int

    @cached_property
    def length(self) -> int:
        """Of the longest box."""
        return ceil_div(ceil_div(self.sweep.count, self.unit), self.boxes) * self.unit

    @cached_property
    def runs(self) -> int:
        return 1 if self._is_shared else len(self.sweep.taps)

    @cached_property
    def run(self) -> int:
        return self._span if self._is_shared else self.length

    @property
    def extent(self) -> int:
        return self.runs * self.run

    @property
    def input_step(self) -> int:
        return 1 if self._is_shared else self.sweep.stride

    @property
    def output_pitch(self) -> int:
        return self.sweep.stride if self._is_shared else 1

    @property
    def tap_pitch(self) -> int:
        return self.sweep.dilation if self._is_shared else self.length

    @property
    def _span(self) -> int:
        sweep = self.sweep
        return (self.length - 1) * sweep.stride + (len(sweep.taps) - 1) * sweep.dilation + 1

    @property
    def _is_shared(self) -> bool:
        return 0 < self._span <= len(self.sweep.taps) * self.length


@dataclass(frozen=True)
class Tiling:
    """One phase of a convolution in boxes of at most `pixels` outputs."""

    geometry: Geometry
    phase: tuple[Sweep, ...]
    blocks: tuple[ChannelBlock, ChannelBlock]  # of the input and the output
    pixels: int
    pitch: int  # elements from one pixel of the window to the next
    unit: int = 1  # the last two axes are cut at multiples of this
    in_place: bool = False  # rows and taps count in `x`, which needs no padding, not in a window

    @cached_property
    def cuts(self) -> list[Cut]:
        """Long lines come first, since they are what lies together in memory."""
        sweeps, units = self._sweeps, (1, 1, self.unit, self.unit)
        has_halo = not self.in_place and any(len(sweep.taps) > 1 for sweep in sweeps[:-1])
        cuts: list[Cut] = []
        for axis in reversed(range(AXES)):
            room = self.pixels // math.prod(cut.length for cut in cuts) // math.prod(units[:axis])
            longest = min(room, _WIDEST_BOX) if has_halo and not cuts else room
            boxes = ceil_div(sweeps[axis].count, max(1, longest // units[axis]) * units[axis])
            cuts.insert(0, Cut(sweeps[axis], boxes, units[axis]))
        return cuts

    @property
    def rows(self) -> int:
        """Pixels in the largest box."""
        return math.prod(cut.length for cut in self.cuts)

    @cached_property
    def pitches(self) -> list[int]:
        """Of the window, along each axis."""
        extents = [cut.extent for cut in self.cuts]
        return [self.pitch * math.prod(extents[axis + 1 :]) for axis in range(AXES)]

    @property
    def window_size(self) -> int:
        return self.pitches[0] * self.cuts[0].extent

    def taps(self) -> dict[int, int]:
        """From the number of each tap in use, in order, to where it is from a row's origin."""
        numbers, sizes = [0], self.geometry.filter
        for sweep, size in zip(self.phase, sizes, strict=True):
            numbers = [number * size + tap for number in numbers for tap in sweep.taps]
        offsets = (
            [
                cut.sweep.place(0, tap) * step if self.in_place else tap * cut.tap_pitch * pitch
                for tap in range(len(cut.sweep.taps))
            ]
            for cut, pitch, step in zip(self.cuts, self.pitches, self._x_steps, strict=True)
        )
        return dict(sorted(zip(numbers, map(sum, product(*offsets)), strict=True)))

    def common(self, width: int) -> Common:
        """For stripes of `width` outputs."""
        geometry = self.geometry
        out_plane, out_steps = self._strides(geometry.output_shape, self.blocks[1])
        rows = self.rows + 2 * CHUNK  # loops and transpositions run over their ends
        return Common(
            geometry.groups,
            geometry.inputs,
            geometry.outputs,
            PADDING_MODES.index(geometry.padding_mode),
            elements=math.prod(geometry.input_shape),
            x_plane=self._strides(geometry.input_shape, self.blocks[0])[0],
            out_plane=out_plane,
            out_first=sum(s.first * n for s, n in zip(self._sweeps, out_steps, strict=True)),
            pitch=self.pitch,
            in_place=self.in_place,
            window=Region((self.window_size + CHUNK * (self.pitch + 2)) * F32.size),
            origins=Region(rows * I64.size),
            places=Region(rows * I64.size),
            contiguous=Region(self.cuts[-1].extent * I64.size),
            spill=Region(rows * width * F32.size),
        )

    def axes(self) -> Iterator[Axis]:
        out_steps = self._strides(self.geometry.output_shape, self.blocks[1])[1]
        each = zip(self.cuts, self.pitches, self._x_steps, out_steps, strict=True)
        for cut, pitch, x_step, out_step in each:
            sweep = cut.sweep
            yield Axis(
                *(sweep.size, sweep.count, cut.boxes, cut.unit, sweep.start, sweep.stride),
                *(x_step, out_step * sweep.spacing),
                *(cut.runs, cut.run, sweep.dilation, cut.input_step),
                pitch=sweep.stride * x_step if self.in_place else cut.output_pitch * pitch,
                coordinates=Region(cut.extent * I64.size),
            )

    @cached_property
    def _sweeps(self) -> list[Sweep]:
        space = list(self.phase)
        if self.unit == 1 and self._is_pointwise:  # then the image is one long line
            space = [Sweep.over(math.prod(sweep.size for sweep in space))]
        batch = max(self.geometry.batch, 1)  # an empty one is described, but never run
        return [Sweep.over(batch), *[Sweep.over(1)] * (AXES - 1 - len(space)), *space]

    @property
    def _x_steps(self) -> list[int]:
        return self._strides(self.geometry.input_shape, self.blocks[0])[1]

    @property
    def _is_pointwise(self) -> bool:
        return all(sweep.is_pointwise for sweep in self.phase)

    def _strides(self, shape: tuple[int, ...], block: ChannelBlock) -> tuple[int, list[int]]:
        """From one block of channels to the next, and along each axis."""
        _, channels, *space = shape
        sizes = [*[1] * (AXES - 1 - len(space)), *space]
        steps = [(block or channels) * math.prod(sizes[axis:]) for axis in range(1, AXES)]
        return (block or 0) * math.prod(space), [channels * math.prod(space), *steps]


def spread(elements: int) -> int:
    """A pitch for that many F32 which keeps neighbouring pixels in different cache sets."""
    line = ALIGNMENT // F32.size
    return elements + line if elements % (4 * line) == 0 else elements
