"""A convolution's argument block: `Common`, an `Axis` for each axis, the kernel's own, then tables.

Python fills these tuples with numbers, and generated code gets the same tuples filled with values.
"""

from collections.abc import Sequence
from typing import NamedTuple

from bitlathe.jit.scratch import aligned
from bitlathe.kernels.steps import Scratch, Slot

AXES = 4  # the batch, then three of space


class Region(NamedTuple):
    """A slot that will hold the offset of this many bytes in each thread's scratch memory."""

    size: int


class Table(NamedTuple):
    """A slot that will hold the position of these entries, which end the block."""

    entries: Sequence[Slot]


class Addresses(NamedTuple):
    """What changes from call to call."""

    x: Slot
    weight: Slot
    out: Slot
    operands: Slot  # a table, for the epilogue
    x_range: Slot = None  # the least and the greatest input, if `x` is codes


class Common(NamedTuple):
    groups: Slot
    inputs: Slot  # channels of a group, as are the outputs
    outputs: Slot
    padding_mode: Slot
    elements: Slot  # of `x`
    x_plane: Slot  # elements from one block of channels to the next
    out_plane: Slot
    out_first: Slot  # the place of the phase's first output
    pitch: Slot  # elements from one pixel of the window to the next
    in_place: Slot  # whether `x` is read where it lies, with no window
    # Regions:
    window: Slot
    origins: Slot  # where each row of the box starts in the window
    places: Slot  # and where it goes in the output
    contiguous: Slot  # for each pixel of a line, how many from it on are neighbours in `x`
    spill: Slot  # results that wait to be transposed into planes


class Axis(NamedTuple):
    size: Slot  # of the input
    count: Slot  # outputs, which are cut into `boxes` at multiples of `unit`
    boxes: Slot
    unit: Slot
    start: Slot  # the first input, which is negative in the padding
    stride: Slot
    x_step: Slot  # elements from one input to the next
    out_step: Slot
    runs: Slot  # the window holds `runs` runs, `jump` inputs apart, of `run` inputs `step` apart
    run: Slot
    jump: Slot
    step: Slot
    pitch: Slot  # elements from one row's origin to the next
    coordinates: Slot  # a region: the offset in `x` of each of the window's pixels


def laid_out(*parts: Sequence[Slot]) -> list[Slot]:
    """The scratch memory and a thread's bytes of it, then these parts with their places settled."""
    slots, used = [None, None, *(slot for part in parts for slot in part)], 0
    for at, slot in enumerate(slots[:]):
        if isinstance(slot, Region):
            slots[at], used = used, used + aligned(slot.size)
        elif isinstance(slot, Table):
            slots[at] = len(slots)
            slots += slot.entries
    return [Scratch(used), used, *slots[2:]]
