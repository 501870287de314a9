"""Cutting a convolution into boxes, and telling a kernel about them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

from bitlathe.jit.arguments import Arguments
from bitlathe.jit.scratch import ALIGNMENT, aligned
from bitlathe.jit.sizes import ceil_div
from bitlathe.jit.types import F32, I64
from bitlathe.kernels.problems.geometry import PADDING_MODES, Geometry, Sweep

AXES = 4  # the batch, then three of space
CHUNK = 8  # channels, and pixels, that are moved or transposed at once
_WIDEST_BOX = 64  # pixels, where neighbouring lines share inputs

# What changes from call to call. `bias` may be null, `operand` is for the epilogue, and `x_range`
# for an input of codes.
ADDRESSES = Arguments("x", "weight", "bias", "out", "scratch", "operand", "x_range")
_OF_AN_AXIS = (
    *("size", "count", "boxes", "unit", "start", "stride", "x_step", "out_step"),
    *("runs", "run", "jump", "step", "pitch", "coordinates"),
)
COMMON = (
    *ADDRESSES.names,
    *("groups", "inputs", "outputs", "padding_mode", "elements", "x_plane", "out_plane"),
    *("out_first", "pitch", "in_place", "thread_bytes"),
    *("contiguous", "origins", "places", "spill", "window"),
    *(f"{name}{axis}" for axis in range(AXES) for name in _OF_AN_AXIS),
)

# How an image's channels lie: in blocks of this many, `[N, C / block, *space, block]`, so that 1
# is torch's usual order. None is channels-last.
Block = int | None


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
class Plan:
    """One phase of a convolution in boxes of at most `pixels` outputs."""

    geometry: Geometry
    phase: tuple[Sweep, ...]
    blocks: tuple[Block, Block]  # of the input and the output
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

    def values(self) -> dict[str, int]:
        geometry, (x_block, out_block) = self.geometry, self.blocks
        x_plane, x_steps = self._strides(geometry.input_shape, x_block)
        out_plane, out_steps = self._strides(geometry.output_shape, out_block)
        values = {
            "groups": geometry.groups,
            "inputs": geometry.inputs,
            "outputs": geometry.outputs,
            "padding_mode": PADDING_MODES.index(geometry.padding_mode),
            "elements": math.prod(geometry.input_shape),
            "x_plane": x_plane,
            "out_plane": out_plane,
            "out_first": sum(s.first * n for s, n in zip(self._sweeps, out_steps, strict=True)),
            "pitch": self.pitch,
            "in_place": self.in_place,
        }
        for axis, cut in enumerate(self.cuts):
            sweep = cut.sweep
            own = {
                "size": sweep.size,
                "count": sweep.count,
                "boxes": cut.boxes,
                "unit": cut.unit,
                "start": sweep.start,
                "stride": sweep.stride,
                "x_step": x_steps[axis],
                "out_step": out_steps[axis] * sweep.spacing,
                "runs": cut.runs,
                "run": cut.run,
                "jump": sweep.dilation,
                "step": cut.input_step,
                "pitch": (
                    sweep.stride * x_steps[axis]
                    if self.in_place
                    else cut.output_pitch * self.pitches[axis]
                ),
            }
            values |= {f"{name}{axis}": value for name, value in own.items()}
        return values

    def memory(self, width: int) -> dict[str, int]:
        """The bytes of a thread's scratch regions, for stripes of `width` outputs."""
        rows = self.rows + 2 * CHUNK  # loops and transpositions run over their ends
        window = self.window_size + CHUNK * (self.pitch + 2)
        return {
            **{f"coordinates{axis}": cut.extent * I64.size for axis, cut in enumerate(self.cuts)},
            "contiguous": self.cuts[-1].extent * I64.size,
            "origins": rows * I64.size,
            "places": rows * I64.size,
            "spill": rows * width * F32.size,
            "window": window * F32.size,
        }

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

    def _strides(self, shape: tuple[int, ...], block: Block) -> tuple[int, list[int]]:
        """From one block of channels to the next, and along each axis."""
        _, channels, *space = shape
        sizes = [*[1] * (AXES - 1 - len(space)), *space]
        steps = [(block or channels) * math.prod(sizes[axis:]) for axis in range(1, AXES)]
        return (block or 0) * math.prod(space), [channels * math.prod(space), *steps]


def spread(elements: int) -> int:
    """A pitch for that many F32 which keeps neighbouring pixels in different cache sets."""
    line = ALIGNMENT // F32.size
    return elements + line if elements % (4 * line) == 0 else elements


@dataclass(frozen=True)
class Step:
    """A plan with what one kernel adds to it: numbers, scratch regions, and tables of integers."""

    plan: Plan
    width: int
    values: Mapping[str, int] = field(default_factory=dict)
    memory: Mapping[str, int] = field(default_factory=dict)
    tables: Mapping[str, Sequence[int]] = field(default_factory=dict)

    def for_samples(self, batch: Any) -> "Step":
        """From a step for one sample to the same boxes for each of any number, even a symbol."""
        sizes = dict.fromkeys(("size0", "count0", "boxes0"), batch)
        elements = batch * math.prod(self.plan.geometry.input_shape)
        return replace(self, values={**self.values, **sizes, "elements": elements})

    def slots(self, arguments: Arguments) -> tuple[list[int], int]:
        """The argument block after its `ADDRESSES`, and a thread's bytes of scratch memory.

        Tables follow the named slots, so that the block is whole wherever it is copied to.
        """
        slots, used = {**self.plan.values(), **self.values}, 0
        for name, size in {**self.plan.memory(self.width), **self.memory}.items():
            slots[name], used = used, used + aligned(size)
        slots["thread_bytes"] = used
        entries: list[int] = []
        for name, table in self.tables.items():
            slots[name] = len(arguments.names) + len(entries)
            entries += table
        named = [slots[name] for name in arguments.names[len(ADDRESSES.names) :]]
        return named + entries, used
