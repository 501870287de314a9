"""The layout of a quantized weight in memory: one for every target and route.

A matrix is cut into *panels* of 16 rows and each panel into *blocks* of 32 columns, both padded
with code 0, or level 0 in a bounded format.

A block is a run of 64-byte *lines*. A line gives each of the 16 rows one 32-bit lane
with four consecutive columns (a *quad*) in its bytes. That is the operand of the byte dot products
of x86 and Arm, and since a lane is an output, no kernel ever sums across a vector.

Codes are split into *planes* of 8, 4, 2 and 1 bits, lowest first. A byte of a plane holds that
plane of several quads, lowest bits first, so a block has exactly as many lines as a code has bits.

    codes    [panel][block][line][16 rows][4 columns]    uint8
    scaling  [panel][record][part][16 rows]              the format's part_dtype
    extras   as the format lists them for the padded matrix, each in whole lines

The matrices of a stack (experts, convolution groups) follow one another, each with every section.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from bitlathe.formats.huge_pages import zeroed_bytes
from bitlathe.formats.weights import Coded, Extra, WeightFormat

PANEL = 16
BLOCK = 32
QUAD = 4
QUADS = BLOCK // QUAD
LINE = PANEL * QUAD

_PACKED_AT_ONCE = 1 << 19  # codes; freeing larger temporaries leaves holes in the heap


@dataclass(frozen=True)
class Plane:
    """Bits `low` to `low + width` of every code. Its lines in a block start at line `low`."""

    low: int
    width: int

    @property
    def mask(self) -> int:
        return (1 << self.width) - 1

    def place(self, quad: int) -> tuple[int, int]:
        """The line that holds this quad, and the shift within its bytes."""
        line, shift = divmod(quad * self.width, 8)
        return self.low + line, shift


@cache
def planes(bits: int) -> tuple[Plane, ...]:
    widths = [8] * (bits // 8) + [width for width in (4, 2, 1) if bits & width]
    return tuple(Plane(sum(widths[:index]), width) for index, width in enumerate(widths))


def extra_bytes(extra: Extra) -> int:
    """Generated code calls this too, with its own values in the shape."""
    return (math.prod(extra.shape) * extra.dtype.itemsize + (LINE - 1)) & -LINE


def extra_offset(extras: dict[str, Extra], name: str) -> int:
    """In bytes from the first extra. Generated code calls this too."""
    earlier = list(extras.values())[: list(extras).index(name)]
    return sum(map(extra_bytes, earlier))


@dataclass(frozen=True)
class Panels:
    format: WeightFormat
    shape: tuple[int, ...]  # [*stack, rows, columns]

    @cached_property
    def matrices(self) -> int:
        return math.prod(self.shape[:-2])

    @cached_property
    def rows(self) -> int:
        return self.shape[-2]

    @cached_property
    def columns(self) -> int:
        return self.shape[-1]

    @cached_property
    def panels(self) -> int:
        return -(-self.rows // PANEL)

    @cached_property
    def blocks(self) -> int:
        return -(-self.columns // BLOCK)

    @cached_property
    def records(self) -> int:
        """Counted over the padding too, so that a kernel may look up any column's scale."""
        return self.format.records(self.blocks * BLOCK)

    @cached_property
    def code_bytes(self) -> int:
        """Of one matrix; its scaling starts here."""
        return self.panels * self.blocks * self.format.number.bits * LINE

    @cached_property
    def extras_start(self) -> int:
        parts = self.panels * self.records * self.format.parts * PANEL
        return self.code_bytes + parts * self.format.part_dtype.itemsize

    @cached_property
    def extras(self) -> dict[str, Extra]:
        return self.format.extras(self.panels * PANEL, self.blocks * BLOCK)

    @cached_property
    def matrix_bytes(self) -> int:
        return self.extras_start + sum(map(extra_bytes, self.extras.values()))

    @cached_property
    def nbytes(self) -> int:
        return self.matrices * self.matrix_bytes

    def pack(self, coded: Coded) -> Tensor:
        buffer = self.without_codes(coded)
        self.put_codes(buffer, coded.codes)
        return buffer

    def without_codes(self, coded: Coded) -> Tensor:
        """A new buffer that has the scaling and the extras, and zeros for codes."""
        like = coded.codes
        is_real = like.is_cpu and type(like) is Tensor
        buffer = (
            zeroed_bytes(self.nbytes) if is_real else like.new_zeros(self.nbytes, dtype=torch.uint8)
        )
        spare_rows = self.panels * PANEL - self.rows
        spare_records, scaling = self.records - coded.scaling.shape[-2], self._sections(buffer)[1]
        padded = pad(coded.scaling, (0, 0, 0, spare_records, 0, spare_rows))
        scaling.copy_(padded.reshape(scaling.shape))
        for name, extra in self.extras_in(buffer).items():
            extra.copy_(coded.extras[name])
        return buffer

    def put_codes(self, buffer: Tensor, codes: Tensor) -> None:
        codes, lines = (
            codes.reshape(self.matrices, self.rows, self.columns),
            self._sections(buffer)[0],
        )
        step = max(1, _PACKED_AT_ONCE // (self.matrices * PANEL * self.columns))
        for band, own in zip(codes.split(step * PANEL, 1), lines.split(step, 1), strict=True):
            self._pack_rows(band, own)

    def unpack(self, buffer: Tensor) -> Coded:
        codes, scaling = self._unpack_rows(*self._sections(buffer))
        padded = (*self.shape[:-2], self.panels * PANEL)
        codes, scaling = (part.unflatten(0, padded) for part in (codes, scaling))
        codes, scaling = codes[..., : self.rows, :], scaling[..., : self.rows, :, :]
        return Coded(self.format, codes, scaling, self.extras_in(buffer))

    def unpack_panels(self, buffer: Tensor, panels: Tensor) -> Coded:
        """The rows of these panels of one matrix, with those that pad the last."""
        codes, scaling = self._unpack_rows(*(part[:, panels] for part in self._sections(buffer)))
        extras = self.extras_in(buffer)
        if self.format.rank:
            up = pad(extras["up"], (0, -self.rows % PANEL)).unflatten(-1, (-1, PANEL))
            extras["up"] = up[..., panels, :].flatten(-2)
        return Coded(self.format, codes, scaling, extras)

    def extras_in(self, buffer: Tensor) -> dict[str, Tensor]:
        """Views of the extras, without their padding."""
        if not self.extras:
            return {}
        rest = buffer.view(*self.shape[:-2], self.matrix_bytes)[..., self.extras_start :]
        sections = rest.split([extra_bytes(extra) for extra in self.extras.values()], dim=-1)
        unpadded = self.format.extras(self.rows, self.columns)
        views = {}
        for section, (name, (shape, dtype)) in zip(sections, self.extras.items(), strict=True):
            padded = section.view(dtype)[..., : math.prod(shape)].unflatten(-1, shape)
            views[name] = padded[..., : unpadded[name].shape[-1]]
        return views

    def _pack_rows(self, codes: Tensor, lines: Tensor) -> None:
        """Into these panels' part of the first section, which is still zeros."""
        filler = self.format.zero_code * self.format.bounded  # code 0 would break the bound
        spare = 0, self.blocks * BLOCK - self.columns, 0, -codes.shape[1] % PANEL
        codes = pad(codes, spare, value=filler).reshape(*lines.shape[:4], BLOCK)
        for plane in planes(self.format.number.bits):
            bits = codes if self.format.number.bits == plane.width else codes >> plane.low
            quads = (bits.to(torch.uint8) & plane.mask).contiguous().view(torch.int32)
            own, sharing = lines[..., plane.low : plane.low + plane.width], 8 // plane.width
            for turn in range(sharing):
                own |= quads[..., turn::sharing] << turn * plane.width

    def _unpack_rows(self, lines: Tensor, scaling: Tensor) -> tuple[Tensor, Tensor]:
        """From parts of the two sections to codes and scaling, with one axis for all rows."""
        number = self.format.number
        codes = lines.new_zeros(*lines.shape[:4], BLOCK, dtype=number.code_dtype)
        quads = lines.new_empty(*lines.shape[:4], QUADS)
        for plane in planes(number.bits):
            own, sharing = lines[..., plane.low : plane.low + plane.width], 8 // plane.width
            for turn in range(sharing):
                quads[..., turn::sharing] = own >> turn * plane.width
            codes |= (quads.view(torch.uint8) & plane.mask).to(number.code_dtype) << plane.low
        codes = codes.view(-1, self.blocks * BLOCK)[:, : self.columns]
        return codes, scaling.flatten(0, 2)[:, : self.format.records(self.columns)]

    def _sections(self, buffer: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the codes and the scaling, each indexed `[matrix, panel, row, ...]`."""
        format, outer = self.format, (self.matrices, self.panels)
        matrices = buffer.view(self.matrices, self.matrix_bytes)
        lines = matrices[:, : self.code_bytes].view(torch.int32)  # a lane moves as one
        lines = lines.view(*outer, self.blocks, format.number.bits, PANEL)
        scaling = matrices[:, self.code_bytes : self.extras_start].view(format.part_dtype)
        scaling = scaling.view(*outer, self.records, format.parts, PANEL)
        return lines.movedim(4, 2), scaling.movedim(4, 2)
