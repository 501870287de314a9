"""The scaling of several neighbouring groups in fewer bits than a float or two for each.

A *scale block* is a row of 16-bit slots: first a field of small integers for each group, as one
little-endian bit stream, and then floats. There are three kinds.

    kind           a group's field    the floats            its scale    its offset
    subscales      s, then m          d, then e             d * s        e * m
    zero_points    z                  a d for each group    d            -d * z
    minifloats     s                  d, in two slots       d * e4m3(s)

Subscales without an offset have no `m` or `e`, and `s` is signed: stored plus half its range. Eight
groups with subscales of 6 bits take 8 slots, half a bit for each of their 256 weights:

    | s0 m0 s1 m1 ... s7 m7 (96 bits) | d | e |

Floats come last so that a kernel may always read two slots for a field, which may straddle them.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from bitlathe.formats.streams import from_stream, stream_bytes, to_stream

SLOT = torch.int16
SLOT_BITS = 16
MOST_GROUPS = 64
MINIFLOAT_BITS = 7  # e4m3 without its sign, in which every code is finite


@dataclass(frozen=True)
class ScaleBlock:
    kind: Literal["subscales", "zero_points", "minifloats"]
    groups: int
    bits: int  # of each small integer
    offset: bool = True

    def __post_init__(self) -> None:
        are_integers = type(self.groups) is type(self.bits) is int
        sizes = are_integers and 0 < self.groups <= MOST_GROUPS and 0 < self.bits <= 8
        suits = {
            "subscales": True,
            "zero_points": self.offset,
            "minifloats": not self.offset and self.bits == MINIFLOAT_BITS,
        }
        if not sizes or not suits.get(self.kind):
            raise ValueError(f"no weight has {self}")

    @property
    def has_zero_points(self) -> bool:
        return self.kind == "zero_points"

    @property
    def has_minifloats(self) -> bool:
        return self.kind == "minifloats"

    @property
    def float_bytes(self) -> int:
        return 4 if self.has_minifloats else 2

    @property
    def integers(self) -> int:
        """In each group's field."""
        return 1 if self.has_zero_points else 1 + self.offset

    @property
    def field_bits(self) -> int:
        return self.integers * self.bits

    @property
    def bias(self) -> int:
        """What is added to a subscale to store it."""
        return 0 if self.offset or self.has_minifloats else 1 << self.bits - 1

    @property
    def first_float(self) -> int:
        """The number of its slot."""
        return -(-self.groups * self.field_bits // SLOT_BITS)

    @property
    def slots(self) -> int:
        floats = self.groups if self.has_zero_points else self.integers
        return self.first_float + floats * self.float_bytes // SLOT.itemsize

    def split(self, per_group: Tensor) -> Tensor:
        """`[..., groups, n]` as `[..., blocks, groups of a block, n]`, with zeros to fill up."""
        spare = -per_group.shape[-2] % self.groups
        blocks: Tensor = pad(per_group, (0, 0, 0, spare)).unflatten(-2, (-1, self.groups))
        return blocks

    def pack(self, integers: Tensor, floats: Tensor) -> Tensor:
        """`[..., blocks, slots]`, from integers as `split` gives them and each block's floats."""
        stream = to_stream((integers + self.bias).to(torch.uint8).flatten(-2), self.bits)
        stream = pad(stream, (0, 2 * self.first_float - stream.shape[-1]))
        return torch.cat([stream, floats.contiguous().view(torch.uint8)], dim=-1).view(SLOT)

    def floats(self, slots: Tensor, dtype: torch.dtype) -> Tensor:
        own = slots[..., self.first_float :]
        return own.clone(memory_format=torch.contiguous_format).view(dtype)

    def unpack(self, slots: Tensor, dtype: torch.dtype) -> Tensor:
        """Each group's scale and any offset, as float32 `[..., groups, parts]`."""
        stream = slots.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        count = self.groups * self.integers
        integers = from_stream(stream[..., : stream_bytes(count, self.bits)], self.bits, count)
        integers = integers.unflatten(-1, (self.groups, -1)).float() - self.bias
        floats = self.floats(slots, dtype).float()
        if self.has_zero_points:
            scaling = torch.stack([floats, -floats * integers[..., 0]], dim=-1)
        elif self.has_minifloats:  # float16 has the same fields, with a bias that is 8 more
            scaling = floats[..., None, :] * ((integers.short() << 7).view(torch.float16) * 256)
        else:
            scaling = floats[..., None, :] * integers
        return scaling.flatten(-3, -2)
