"""A quantized weight as checkpoints hold it: flat bytes that describe themselves.

    "BLQW" | version: u16 | header length: u16 | JSON header | codes | scaling

Codes are row-major, each row a little-endian bit stream that starts on a new byte. Scaling is
`[row][group][part]`. Nothing here favours a processor; docs/checkpoints.md is the contract.
"""

import json
import math
import struct
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from bitlathe.formats.names import dtype_name, look_up
from bitlathe.formats.numbers import number_named
from bitlathe.formats.scheme import Scheme, weight_format
from bitlathe.formats.weights import FLOAT_DTYPES, SCALE_DTYPES, Coded, WeightFormat

VERSION = 1
LARGEST_SIDE = 2**31 - 1
_MAGIC = b"BLQW"
_PREFIX = struct.Struct("<4sHH")


@dataclass(frozen=True)
class Header:
    """Everything about a quantized weight but its numbers."""

    shape: tuple[int, ...]  # [*stack, rows, columns]
    dtype: torch.dtype  # the float type that it stands for
    scheme: Scheme  # as the user asked for it
    format: WeightFormat  # as it was settled, so that a new default cannot change old bytes

    def __post_init__(self) -> None:
        sides = [type(side) is int and 0 < side <= LARGEST_SIDE for side in self.shape]
        if len(sides) < 2 or not all(sides):
            raise ValueError(
                f"a weight needs two or more axes, each of 1 to {LARGEST_SIDE} elements; "
                f"this one has shape {list(self.shape)}"
            )

    def to_json(self) -> str:
        fields = {
            "shape": self.shape,
            "dtype": dtype_name(self.dtype),
            "scheme": asdict(self.scheme),
            "number": self.format.number.name,
            "group": self.format.group,
            "offset": self.format.offset,
            "scale_dtype": dtype_name(self.format.scale_dtype),
        }
        return json.dumps(fields, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Header":
        try:
            fields = json.loads(text)
            group: Any = "row" if fields["group"] is None else fields["group"]
            # A scheme checks these three as it would for a user.
            settled = weight_format(
                Scheme(fields["number"], group_size=group, offset=fields["offset"])
            )
            scale_dtype = _dtype_named(fields["scale_dtype"], SCALE_DTYPES)
            return cls(
                tuple(fields["shape"]),
                _dtype_named(fields["dtype"], FLOAT_DTYPES),
                Scheme(**fields["scheme"]),
                WeightFormat(
                    number_named(fields["number"]), settled.group, settled.offset, scale_dtype
                ),
            )
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"the weight's header is damaged: {error!r}") from error


def serialize(header: Header, coded: Coded) -> Tensor:
    text = header.to_json().encode()
    prefix = bytearray(_PREFIX.pack(_MAGIC, VERSION, len(text)) + text)
    return torch.cat(
        [
            torch.frombuffer(prefix, dtype=torch.uint8).to(coded.codes.device),
            _to_stream(coded.codes, header.format.number.bits).flatten(),
            coded.scaling.flatten().contiguous().view(torch.uint8),
        ]
    )


def read_header(data: Tensor) -> tuple[Header, int]:
    """The header at the start of `data`, and where it ends."""
    if data.dtype != torch.uint8 or data.dim() != 1:
        raise ValueError(
            "a quantized weight is stored as flat uint8, "
            f"not as {dtype_name(data.dtype)} of shape {list(data.shape)}"
        )
    prefix = bytes(data[: _PREFIX.size].tolist())
    if len(prefix) < _PREFIX.size or not prefix.startswith(_MAGIC):
        raise ValueError("these bytes are not a bitlathe weight")
    _, version, length = _PREFIX.unpack(prefix)
    if version > VERSION:
        raise ValueError(
            f"the weight has format version {version} and this bitlathe reads up to {VERSION}; "
            "upgrade bitlathe"
        )
    end = _PREFIX.size + length
    return Header.from_json(bytes(data[_PREFIX.size : end].tolist())), end


def deserialize(data: Tensor) -> tuple[Header, Coded]:
    header, start = read_header(data)
    format, (*outer, columns) = header.format, header.shape
    groups = format.groups(columns)
    middle = start + math.prod(outer) * _stream_bytes(columns, format.number.bits)
    end = middle + math.prod(outer) * groups * format.parts * format.scale_dtype.itemsize
    if data.numel() != end:
        raise ValueError(
            f"a weight of shape {list(header.shape)} as {format} has the size {end} bytes, "
            f"but {data.numel()} are stored"
        )
    codes = _from_stream(data[start:middle].reshape(*outer, -1), format.number.bits, columns)
    scaling = data[middle:].clone().view(format.scale_dtype).view(*outer, groups, format.parts)
    if not scaling.isfinite().all():
        raise ValueError("the weight's scales are damaged: some are NaN or infinite")
    return header, Coded(format, codes, scaling)


def _dtype_named(name: object, dtypes: tuple[torch.dtype, ...]) -> torch.dtype:
    return look_up("dtype", name, {dtype_name(dtype): dtype for dtype in dtypes})


def _stream_bytes(columns: int, bits: int) -> int:
    return -(-columns * bits // 8)


def _overlaps(bits: int) -> list[tuple[int, int, int]]:
    """Eight codes fill `bits` bytes: each (code, byte, the code's first bit within that byte)."""
    pairs = ((code, byte) for code in range(8) for byte in range(bits))
    places = ((code, byte, code * bits - byte * 8) for code, byte in pairs)
    return [place for place in places if -bits < place[2] < 8]


def _shifted(values: Tensor, left: int) -> Tensor:
    return values << left if left >= 0 else values >> -left


def _to_stream(codes: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return codes
    columns = codes.shape[-1]
    eights = pad(codes, (0, -columns % 8)).unflatten(-1, (-1, 8))
    stream = codes.new_zeros(*eights.shape[:-1], bits)
    for code, byte, start in _overlaps(bits):
        stream[..., byte] |= _shifted(eights[..., code], start)
    return stream.flatten(-2)[..., : _stream_bytes(columns, bits)]


def _from_stream(stream: Tensor, bits: int, columns: int) -> Tensor:
    if bits == 8:
        return stream
    runs = pad(stream, (0, -stream.shape[-1] % bits)).unflatten(-1, (-1, bits))
    eights = stream.new_zeros(*runs.shape[:-1], 8)
    for code, byte, start in _overlaps(bits):
        eights[..., code] |= _shifted(runs[..., byte], -start)
    return eights.flatten(-2)[..., :columns] & (1 << bits) - 1
