"""The sizes of one convolution, and which inputs each output reads."""

import math
from dataclasses import dataclass, replace
from itertools import groupby, product

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


@dataclass(frozen=True)
class Axis:
    """One spatial axis. `padding` is what comes before; `outputs` implies what comes after."""

    size: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    padding: int

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1


@dataclass(frozen=True)
class Geometry:
    batch: int
    groups: int
    inputs: int  # channels of one group, as are the outputs
    outputs: int
    axes: tuple[Axis, ...]
    padding_mode: str = "zeros"
    transposed: bool = False

    @property
    def filter(self) -> tuple[int, ...]:
        return tuple(axis.taps for axis in self.axes)

    @property
    def stride(self) -> tuple[int, ...]:
        return tuple(axis.stride for axis in self.axes)

    @property
    def dilation(self) -> tuple[int, ...]:
        return tuple(axis.dilation for axis in self.axes)

    @property
    def columns(self) -> int:
        """The length of a patch: all taps, each with a group's inputs."""
        return math.prod(self.filter) * self.inputs

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.batch, self.groups * self.inputs, *(axis.size for axis in self.axes)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.batch, self.groups * self.outputs, *(axis.outputs for axis in self.axes)

    def __str__(self) -> str:
        settings = {"stride": self.stride, "dilation": self.dilation}
        return ", ".join(
            [
                f"{by(self.input_shape)} to {by(self.output_shape)}",
                f"{'transposed ' if self.transposed else ''}filter {by(self.filter)}",
                *(f"{name} {by(sizes)}" for name, sizes in settings.items() if max(sizes) > 1),
                *([f"{self.groups} groups"] if self.groups > 1 else []),
            ]
        )


def by(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes))


@dataclass(frozen=True)
class Sweep:
    """Outputs along one axis that all use the same taps.

    The `i`th is output `first + i * spacing`. Its `j`th tap, which is number `taps[j]` of the
    filter, reads input `start + i * stride + j * dilation`.
    """

    size: int
    count: int
    taps: range = range(1)
    start: int = 0
    stride: int = 1
    dilation: int = 1
    first: int = 0
    spacing: int = 1

    @classmethod
    def over(cls, size: int) -> "Sweep":
        """Each output reads the input in its own place."""
        return cls(size, size)

    def place(self, output: int, tap: int) -> int:
        return self.start + output * self.stride + tap * self.dilation

    @property
    def is_pointwise(self) -> bool:
        return replace(self, dilation=1) == Sweep.over(self.size)


def phases(geometry: Geometry) -> list[tuple[Sweep, ...]]:
    """Plain convolutions that give every output once. Only a transposed one needs several."""
    return list(product(*(_sweeps(axis, geometry.transposed) for axis in geometry.axes)))


def unpadded(sweep: Sweep) -> list[Sweep]:
    """The same outputs, in runs that each leave out the taps which would read zero padding."""

    def inside(output: int) -> list[int]:
        return [tap for tap in range(len(sweep.taps)) if 0 <= sweep.place(output, tap) < sweep.size]

    def part(taps: list[int], outputs: list[int]) -> Sweep:
        low = min(taps, default=0)
        start, first = sweep.place(outputs[0], low), sweep.first + outputs[0] * sweep.spacing
        kept = sweep.taps[low : low + len(taps)]
        return replace(sweep, count=len(outputs), taps=kept, start=start, first=first)

    return [part(taps, list(run)) for taps, run in groupby(range(sweep.count), inside)]


def _sweeps(axis: Axis, transposed: bool) -> list[Sweep]:
    size, stride, dilation = axis.size, axis.stride, axis.dilation
    if not transposed:
        return [Sweep(size, axis.outputs, range(axis.taps), -axis.padding, stride, dilation)]
    # Tap t carries input i to output i * stride + t * dilation - padding, so outputs a stride
    # apart share their taps, and meet them in reverse order.
    common, sweeps = math.gcd(stride, dilation), []
    for first in range(min(stride, axis.outputs)):
        place, count = first + axis.padding, len(range(first, axis.outputs, stride))
        last = max(
            (t for t in range(axis.taps) if (place - t * dilation) % stride == 0), default=-1
        )
        taps, start = range(last, -1, -stride // common), (place - last * dilation) // stride
        sweeps.append(Sweep(size, count, taps, start, 1, dilation // common, first, stride))
    return sweeps
