"""What generated code knows of its plan: the argument block, and the box at hand."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from bitlathe.jit.arguments import Arguments
from bitlathe.jit.builder import Builder
from bitlathe.jit.types import I64, U8, Type
from bitlathe.jit.values import Index, Pointer, Value
from bitlathe.kernels.cpu.conv.plan import AXES, CHUNK, Block


@dataclass(frozen=True)
class Channels:
    """How to find a channel in an image, given the place of its pixel."""

    block: Block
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
    """One thread's view of the argument block."""

    def __init__(self, v: Builder, arguments: Arguments, blocks: tuple[Block, Block]) -> None:
        self.v = v
        # Loaded here, once: LLVM cannot tell that no store in a loop changes them.
        self._slots = {name: arguments.integer(v, name) for name in arguments.names}
        self.x_channels = Channels(blocks[0], self["x_plane"])
        self.out_channels = Channels(blocks[1], self["out_plane"])

    def __getitem__(self, name: str) -> Value:
        return self._slots[name]

    def axes(self, name: str) -> list[Value]:
        return [self[f"{name}{axis}"] for axis in range(AXES)]

    def pointer(self, name: str, type: Type) -> Pointer:
        return self.v.pointer(self[name], type)

    def memory(self, name: str, type: Type = I64) -> Pointer:
        own = self.pointer("scratch", U8) + self.v.thread * self["thread_bytes"]
        return (own + self[name]).view(type)

    def table(self, name: str) -> Pointer:
        return self.v.arguments + self[name]

    @contextmanager
    def share(self, groups: Index, stripes: Value) -> Iterator["Piece"]:
        """Loop over this thread's pieces of the work."""
        v, total = self.v, stripes * groups
        for boxes in self.axes("boxes"):
            total *= boxes
        held = v.variable(v.index(-1))
        with v.claim(total) as item:
            key, previous = item // stripes, held.value
            number, held.value = key // groups, key
            has_moved = (previous < 0) | number.differs(previous // groups)
            box = self._box(number)
            yield Piece(box, key % groups, item % stripes, has_moved, key.differs(previous))

    def _box(self, number: Value) -> "Box":
        firsts: list[Value] = []
        lengths: list[Value] = []
        for axis in reversed(range(AXES)):
            count, boxes, unit = (self[f"{name}{axis}"] for name in ("count", "boxes", "unit"))
            index, number, units = number % boxes, number // boxes, (count + unit - 1) // unit
            first, stop = (edge * units // boxes * unit for edge in (index, index + 1))
            firsts.insert(0, first)
            lengths.insert(0, self.v.minimum(stop, count) - first)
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
        frame, v = self.frame, self.frame.v
        origins, places, steps = (
            frame.memory("origins"),
            frame.memory("places"),
            frame.axes("out_step"),
        )
        corner, row = frame["out_first"] + dot(self.firsts, steps), v.variable(v.index(0))
        with loops(v, self.lengths) as indices:
            (origins + row.value).store(dot(indices, frame.axes("pitch")))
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
