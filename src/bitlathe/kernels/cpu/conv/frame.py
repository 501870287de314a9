"""What generated code knows of its tiling: the argument block, and the box at hand."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from bitlathe.jit.builder import Builder
from bitlathe.jit.types import I64, U8, Type
from bitlathe.jit.values import Index, Pointer, Value
from bitlathe.kernels.cpu.conv.slots import AXES, Addresses, Axis, Common
from bitlathe.kernels.cpu.conv.tiling import CHUNK, ChannelBlock


@dataclass(frozen=True)
class Channels:
    """How to find a channel in an image, given the place of its pixel."""

    block: ChannelBlock
    plane: Value

    def offset(self, channel: Value) -> Value:
        if self.block is None:
            return channel
        shift = self.block.bit_length() - 1
        return (channel >> shift) * self.plane + (channel & self.block - 1)

    def load(self, pixel: Pointer, first: Value, lanes: int) -> Value:
        unit = self.block or lanes
        offsets = (self.offset(first + lane) for lane in range(0, lanes, unit))
        return pixel.builder.join([(pixel + offset).load(unit) for offset in offsets])

    def gather(self, pixel: Pointer, first: Value, stop: Value, lanes: int) -> Value:
        """Like `load`, but lanes past channel `stop` repeat the end."""
        v, unit = pixel.builder, self.block or 1
        channels = (v.minimum(first + lane, stop - unit) for lane in range(0, lanes, unit))
        return v.join([(pixel + self.offset(channel)).load(unit) for channel in channels])


class Frame:
    """One thread's view of the argument block, whose last part is a tuple of the type `own`."""

    def __init__(self, v: Builder, own: Any, blocks: tuple[ChannelBlock, ChannelBlock]) -> None:
        # Loaded here, once: LLVM cannot tell that no store in a loop changes them.
        slots = ((v.arguments + position).load() for position in count())

        def read(part: Any) -> Any:
            return part(*islice(slots, len(part._fields)))

        self.v, self._scratch = v, v.pointer(next(slots), U8) + v.thread * next(slots)
        self.addresses: Addresses = read(Addresses)
        self.common: Common = read(Common)
        self.axes: list[Axis] = [read(Axis) for _ in range(AXES)]
        self.own = read(own)
        self.pitches: list[Value] = [axis.pitch for axis in self.axes]
        self.origins, self.places = map(self.memory, (self.common.origins, self.common.places))
        self.x_channels = Channels(blocks[0], self.common.x_plane)
        self.out_channels = Channels(blocks[1], self.common.out_plane)

    def memory(self, region: Value, type: Type = I64) -> Pointer:
        return (self._scratch + region).view(type)

    def table(self, position: Value) -> Pointer:
        return self.v.arguments + position

    @contextmanager
    def share(self, groups: Index, stripes: Value) -> Iterator["Piece"]:
        """Loop over this thread's pieces of the work."""
        v, total = self.v, stripes * groups
        for axis in self.axes:
            total *= axis.boxes
        held = v.variable(v.index(-1))
        with v.claim(total, by_share=True) as item:
            key, previous = item // stripes, held.value
            number, held.value = key // groups, key
            has_moved = (previous < 0) | number.differs(previous // groups)
            box = self._box(number)
            yield Piece(box, key % groups, item % stripes, has_moved, key.differs(previous))

    def _box(self, number: Value) -> "Box":
        firsts: list[Value] = []
        lengths: list[Value] = []
        for axis in reversed(self.axes):
            boxes, unit = axis.boxes, axis.unit
            index, number, units = number % boxes, number // boxes, (axis.count + unit - 1) // unit
            first, stop = (edge * units // boxes * unit for edge in (index, index + 1))
            firsts.insert(0, first)
            lengths.insert(0, self.v.minimum(stop, axis.count) - first)
        return Box(self, firsts, lengths)


@dataclass(frozen=True)
class Box:
    frame: Frame
    firsts: list[Value]
    lengths: list[Value]

    @property
    def rows(self) -> Value:
        """Its pixels, which are the rows of a matmul."""
        samples, depth, height, width = self.lengths
        return samples * depth * height * width

    def list_rows(self) -> None:
        """Note where each row starts in the window, and its place in the output.

        The last entry is repeated, so that a tile may overhang.
        """
        frame, v, origins, places = self.frame, self.frame.v, self.frame.origins, self.frame.places
        steps = [axis.out_step for axis in frame.axes]
        corner, row = frame.common.out_first + dot(self.firsts, steps), v.variable(v.index(0))
        with loops(v, self.lengths) as indices:
            (origins + row.value).store(dot(indices, frame.pitches))
            (places + row.value).store(corner + dot(indices, steps))
            row.value += 1
        (origins + row.value).store(v.broadcast((origins + (row.value - 1)).load(), CHUNK))


@dataclass(frozen=True)
class Piece:
    """A stripe of one group's outputs for one box."""

    box: Box
    group: Value
    stripe: Value
    has_moved: Value  # whether this thread's last piece had another box
    is_new: Value  # or another group


@contextmanager
def loops(v: Builder, stops: Sequence[Value], steps: Sequence[int] = ()) -> Iterator[list[Value]]:
    """Nested loops, the first outermost."""
    with ExitStack() as stack:
        bounds = zip(stops, steps or [1] * len(stops), strict=True)
        yield [stack.enter_context(v.loop(0, stop, step)) for stop, step in bounds]


def dot(indices: Sequence[Value], steps: Sequence[Value]) -> Value:
    first, *rest = (index * step for index, step in zip(indices, steps, strict=True))
    return sum(rest, first)
