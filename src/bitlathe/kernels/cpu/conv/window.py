"""Copying the inputs of a box into its window, with padding, as `[pixel][channel]`.

Stores are whole vectors. They run over into pixels that are written later.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from bitlathe.jit.builder import Builder
from bitlathe.jit.shuffles import transposed
from bitlathe.jit.types import Type
from bitlathe.jit.values import Pointer, Value
from bitlathe.kernels.cpu.conv.frame import Box, Frame, Piece, dot, loops
from bitlathe.kernels.cpu.conv.tiling import CHUNK
from bitlathe.kernels.cpu.fetching import fetch_ahead
from bitlathe.kernels.problems.geometry import PADDING_MODES

_ZERO = -(1 << 60)  # in place of an offset; any sum of offsets that has it stays negative
_WORTH_TRANSPOSING = 3  # pixels in a row


@dataclass(frozen=True)
class Window:
    frame: Frame
    source: Type
    type: Type
    convert: Callable[[Value], Value] | None = None  # to `type`, where a cast will not do
    zero: Value | None = None  # what stands for zero, unless zero does

    @property
    def start(self) -> Pointer:
        return self.frame.memory(self.frame.common.window, self.type)

    def zeros(self, lanes: int = CHUNK) -> Value:
        v = self.frame.v
        return v.broadcast(v.constant(0, self.type) if self.zero is None else self.zero, lanes)

    @contextmanager
    def follow(self, piece: Piece) -> Iterator[None]:
        """The body, which is to fill the window, runs unless it holds the piece's inputs."""
        v = self.frame.v
        with v.when(piece.has_moved):
            self._move_to(piece.box)
        with v.when(piece.is_new):
            yield

    def _move_to(self, box: Box) -> None:
        """List the box's rows and, for each axis, the offsets of the window's pixels in `x`."""
        frame, v = self.frame, self.frame.v
        box.list_rows()
        for axis, first in zip(frame.axes, box.firsts, strict=True):
            with loops(v, [axis.runs, axis.run]) as (tap, index):
                wanted = axis.start + first * axis.stride + tap * axis.jump + index * axis.step
                found = _padded(v, wanted, axis.size, frame.common.padding_mode)
                offset = v.select((found >= 0) & (found < axis.size), found * axis.x_step, _ZERO)
                (frame.memory(axis.coordinates) + tap * axis.run + index).store(offset)
        if frame.x_channels.block == 1:
            self._count_contiguous()

    def fill(self, first: Value, channels: Value) -> None:
        """Copy that many channels, from channel `first` on."""
        if self.frame.x_channels.block == 1:
            self._transpose_planes(first, channels)
        else:
            self._copy_pixels(first, channels)

    def pixels(self, piece: Piece, first: Value, channels: Value) -> Pointer:
        """What the rows' origins count from: the window, filled if need be, or else `x` itself."""
        frame, v, is_needed = self.frame, self.frame.v, self.frame.common.in_place.equals(0)
        with self.follow(piece), v.when(is_needed):
            self.fill(first, channels)
        corner = v.pointer(frame.addresses.x, self.type) + first
        corner += dot(piece.box.firsts, frame.pitches)
        return v.either(is_needed, self.start, corner)

    def _copy_pixels(self, first: Value, channels: Value) -> None:
        frame, v, layout = self.frame, self.frame.v, self.frame.x_channels
        x = v.pointer(frame.addresses.x, self.source)
        widest = 2 * CHUNK if layout.block else max(2 * CHUNK, v.lanes(self.source))
        with self._lines() as (line, pixels), v.loop(self._extents[-1]) as index:
            offset = line + (self._columns + index).load()
            pixel = pixels + index * frame.common.pitch
            with v.when(offset < 0), v.loop(0, channels, CHUNK) as channel:
                (pixel + channel).store(self.zeros())
            with v.when(offset >= 0):
                done = v.index(0)
                for lanes in dict.fromkeys((widest, 2 * CHUNK)):
                    with v.loop(done, channels & -lanes, lanes) as channel:
                        if layout.block is None:
                            fetch_ahead(x + offset + first + channel, lanes)
                        values = layout.load(x + offset, first + channel, lanes)
                        (pixel + channel).store(self._held(values))
                    done = channels & -lanes
                with v.loop(done, channels, CHUNK) as channel:
                    values = layout.gather(x + offset, first + channel, first + channels, CHUNK)
                    (pixel + channel).store(self._held(values))

    def _transpose_planes(self, first: Value, channels: Value) -> None:
        """The last channels go first, since they run over into the next pixel's first ones."""
        frame, v, pitch = self.frame, self.frame.v, self.frame.common.pitch
        x, top = frame.v.pointer(frame.addresses.x, self.source), (channels - 1) & -CHUNK
        with v.loop(0, channels, CHUNK) as done:
            channel, index = top - done, v.variable(v.index(0))
            planes = [
                (first + v.minimum(channel + lane, channels - 1)) * frame.common.x_plane
                for lane in range(CHUNK)
            ]
            last_safe = frame.common.elements - CHUNK - planes[-1]
            with self._lines() as (line, pixels):
                index.value = v.index(0)
                with v.repeat(lambda: index.value < self._extents[-1]):
                    offset = line + (self._columns + index.value).load()
                    count = (frame.memory(frame.common.contiguous) + index.value).load()
                    pixel, sources = pixels + channel + index.value * pitch, x + offset
                    many = (offset >= 0) & (offset <= last_safe) & (count >= _WORTH_TRANSPOSING)
                    index.value += v.select(many, count, 1)
                    with v.when(many):
                        rows = [self._held((sources + plane).load(CHUNK)) for plane in planes]
                        for step, values in enumerate(transposed(rows)):
                            (pixel + step * pitch).store(values)
                    with v.when(~many):
                        pixel.store(self.zeros())
                        with v.when(offset >= 0):
                            lanes = [(sources + plane).load() for plane in planes]
                            pixel.store(self._held(v.join(lanes)))

    def _held(self, values: Value) -> Value:
        return values.to(self.type) if self.convert is None else self.convert(values)

    def _count_contiguous(self) -> None:
        """For each pixel of a line, how many from it on are neighbours in `x`, up to a chunk."""
        v, extent = self.frame.v, self._extents[-1]
        count, following = v.variable(v.index(0)), v.variable(v.index(_ZERO))
        with v.loop(extent) as done:
            index = extent - 1 - done
            offset = (self._columns + index).load()
            joined = following.value.equals(offset + 1)
            count.value = v.select(joined, v.minimum(count.value + 1, CHUNK), 1)
            following.value = offset
            (self.frame.memory(self.frame.common.contiguous) + index).store(count.value)

    @contextmanager
    def _lines(self) -> Iterator[tuple[Value, Pointer]]:
        """Loop over the window's lines: each one's offset in `x`, and its first pixel."""
        frame, (*outer, width) = self.frame, self._extents
        with loops(frame.v, outer) as indices:
            offset, number = frame.v.index(0), frame.v.index(0)
            for axis, index in enumerate(indices):
                offset += (frame.memory(frame.axes[axis].coordinates) + index).load()
                number = number * outer[axis] + index
            yield offset, self.start + number * width * frame.common.pitch

    @property
    def _extents(self) -> list[Value]:
        return [axis.runs * axis.run for axis in self.frame.axes]

    @property
    def _columns(self) -> Pointer:
        return self.frame.memory(self.frame.axes[-1].coordinates)


def _padded(v: Builder, wanted: Value, size: Value, mode: Value) -> Value:
    """The coordinate that stands in for `wanted`. If that too is outside, the input is zero."""
    last = size - 1
    stand_ins = {
        "reflect": last - abs(last - abs(wanted)),
        "replicate": v.minimum(v.maximum(wanted, 0), last),
        "circular": wanted + v.select(wanted < 0, size, v.select(wanted > last, -size, 0)),
    }
    for name, stand_in in stand_ins.items():
        wanted = v.select(mode.equals(PADDING_MODES.index(name)), stand_in, wanted)
    return wanted
