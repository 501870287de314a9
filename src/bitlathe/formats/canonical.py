"""A quantized weight as checkpoints hold it: flat bytes that describe themselves.

    "BLQW" | version: u16 | header length: u16 | JSON header | codes | scaling | extras | checksum

Codes are row-major, each row a little-endian bit stream that starts on a new byte. Scaling is
`[row][record][part]`, and the extras are those that `WeightFormat.extras` lists. The checksum, a
u32 of all that precedes it, came with version 2. Nothing here favours a processor;
docs/checkpoints.md is the contract.
"""

import json
import math
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from bitlathe.formats.bounded import BOUND, sums_by_sign
from bitlathe.formats.checksum import Checksum, checksum_of
from bitlathe.formats.codebook import LARGEST_LEVEL, ramp_levels
from bitlathe.formats.names import dtype_name, look_up
from bitlathe.formats.rotation import Rotation
from bitlathe.formats.scale_blocks import ScaleBlock
from bitlathe.formats.scheme import Scheme, weight_format
from bitlathe.formats.streams import from_stream, stream_bytes, to_stream
from bitlathe.formats.weights import (
    FACTOR_DTYPES,
    FLOAT_DTYPES,
    SCALE_DTYPES,
    Coded,
    Extra,
    WeightFormat,
)

VERSION = 2
LARGEST_SIDE = 2**31 - 1
_MAGIC = b"BLQW"
_PREFIX = struct.Struct("<4sHH")
_CHECKSUM = struct.Struct("<I")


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
        if self.format.rotation and not self.format.rotation.suits(self.shape[-1]):
            raise ValueError(f"{self.shape[-1]} columns are no whole number of rotated runs")
        if self.format.bounded and not self.format.may_be_bounded:
            raise ValueError(f"no weight is {self.format}")

    def to_json(self) -> str:
        format = self.format
        fields = {
            "shape": self.shape,
            "dtype": dtype_name(self.dtype),
            "scheme": asdict(self.scheme),
            "number": format.number.name,
            "group": format.group,
            "offset": format.offset,
            "scale_dtype": dtype_name(format.scale_dtype),
        }
        optional = {
            "codebook": format.codebook,
            "rotation": format.rotation and astuple(format.rotation)[: 2 + format.rotation.signed],
            "rank": format.rank,
            "factor_dtype": format.rank and dtype_name(format.factor_dtype),
            "static": format.static,
            "bounded": format.bounded,
            "column_scales": format.column_scales,
            "scale_block": format.scale_block and astuple(format.scale_block)[:3],
            "permuted": format.permuted,
        }
        fields |= {name: value for name, value in optional.items() if value}
        return json.dumps(fields, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Header":
        try:
            fields = json.loads(text)
            dtype = _dtype_named(fields["dtype"], FLOAT_DTYPES)
            return cls(tuple(fields["shape"]), dtype, Scheme(**fields["scheme"]), _format(fields))
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"the weight's header is damaged: {error!r}") from error


def _format(fields: dict[str, Any]) -> WeightFormat:
    codebook = fields.get("codebook")
    if codebook not in (None, "matrix", "group") or (codebook == "group" and fields["offset"]):
        raise ValueError(f"no weight has the codebook {codebook!r} with this scaling")
    checked = Scheme(  # as it would be for a user
        fields["number"],
        group_size="row" if fields["group"] is None else fields["group"],
        offset="auto" if codebook == "group" else fields["offset"],
        svd_rank=fields.get("rank", 0),
        codebook=codebook is not None,
        static=fields.get("static", False),
    )
    settled, block = weight_format(checked), None
    if "scale_block" in fields:
        kind, groups, bits = fields["scale_block"]
        block = ScaleBlock(kind, groups, bits, settled.offset)
    return replace(
        settled,
        offset=settled.offset and codebook != "group",
        scale_dtype=_dtype_named(fields["scale_dtype"], SCALE_DTYPES),
        codebook=codebook,
        rotation=Rotation(*fields["rotation"]) if "rotation" in fields else None,
        factor_dtype=_dtype_named(fields.get("factor_dtype", "bfloat16"), FACTOR_DTYPES),
        bounded=bool(fields.get("bounded")),
        column_scales=bool(fields.get("column_scales")),
        scale_block=block,
        permuted=bool(fields.get("permuted")),
    )


def serialize(header: Header, coded: Coded) -> Tensor:
    if coded.codes.is_meta:
        return coded.codes.new_empty(serialized_size(header), dtype=torch.uint8)
    chunks = serialize_in_parts(header, [coded])
    return torch.cat([chunk.to(coded.codes.device) for chunk in chunks])


def serialize_in_parts(header: Header, parts: Iterable[Coded]) -> Iterator[Tensor]:
    """The bytes of a weight that comes a run of rows at a time. Only their scaling is kept."""
    checksum = Checksum()
    for chunk in _chunks(header, parts):
        checksum.add(chunk)
        yield chunk
    yield torch.tensor(list(_CHECKSUM.pack(checksum.finish())), dtype=torch.uint8, device="cpu")


def _chunks(header: Header, parts: Iterable[Coded]) -> Iterator[Tensor]:
    yield torch.frombuffer(_opening(header), dtype=torch.uint8)
    arrays = []
    for part in parts:
        yield to_stream(part.codes, header.format.number.bits).flatten()
        arrays.append({"scaling": part.scaling, **part.extras})
    for name in _arrays(header):
        pieces = [own[name] for own in arrays]
        if len(header.shape) == 2 and name in ("down", "column_scales"):  # each part repeats these
            pieces = pieces[:1]
        elif len(header.shape) == 2 and name == "up":  # its rows lie along its last axis
            pieces = [torch.cat(pieces, dim=-1)]
        yield from map(_as_bytes, pieces)


def _opening(header: Header) -> bytearray:
    text = header.to_json().encode()
    return bytearray(_PREFIX.pack(_MAGIC, VERSION, len(text)) + text)


def serialized_size(header: Header) -> int:
    return len(_opening(header)) + sum(_section_sizes(header)) + _CHECKSUM.size


def _section_sizes(header: Header) -> list[int]:
    """In bytes: the codes, and each array."""
    *outer, columns = header.shape
    codes = math.prod(outer) * stream_bytes(columns, header.format.number.bits)
    arrays = (math.prod(shape) * dtype.itemsize for shape, dtype in _arrays(header).values())
    return [codes, *arrays]


def _as_bytes(array: Tensor) -> Tensor:
    return array.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _arrays(header: Header) -> dict[str, Extra]:
    """What follows the codes, for the whole stack."""
    format, (*stack, rows, columns) = header.format, header.shape
    scaling = Extra((rows, format.records(columns), format.parts), format.part_dtype)
    arrays = {"scaling": scaling, **format.extras(rows, columns)}
    return {name: Extra((*stack, *shape), dtype) for name, (shape, dtype) in arrays.items()}


def read_header(data: Tensor) -> tuple[Header, int]:
    """The header at the start of `data`, and where it ends."""
    end = _PREFIX.size + _read_prefix(data)[1]
    return Header.from_json(bytes(data[_PREFIX.size : end].tolist())), end


def _read_prefix(data: Tensor) -> tuple[int, int]:
    """The format version, and the length of the header."""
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
    return version, length


def deserialize(data: Tensor) -> tuple[Header, Coded]:
    header, stream, arrays = sections(data)
    return header, decoded(header, stream, arrays)


def sections(
    data: Tensor, summed: Callable[[Tensor], int] = lambda data: checksum_of([data])
) -> tuple[Header, Tensor, dict[str, Tensor]]:
    """Views of each row's codes, and of the arrays with a last axis for each number's bytes."""
    header, start = read_header(data)
    has_checksum = _read_prefix(data)[0] >= 2
    sizes = [start, *_section_sizes(header), _CHECKSUM.size * has_checksum]
    if data.numel() != sum(sizes):
        raise ValueError(
            f"a weight of shape {list(header.shape)} as {header.format} has the size "
            f"{sum(sizes)} bytes, but {data.numel()} are stored"
        )
    _, stream, *rest, checksum = data.split(sizes)
    if has_checksum:
        (expected,) = _CHECKSUM.unpack(bytes(checksum.tolist()))
        if summed(data[: -_CHECKSUM.size]) != expected:
            raise ValueError("the weight is damaged: it does not match its checksum")
    arrays = {
        name: section.view(*shape, dtype.itemsize)
        for section, (name, (shape, dtype)) in zip(rest, _arrays(header).items(), strict=True)
    }
    return header, stream.view(*header.shape[:-1], -1), arrays


def decoded(header: Header, stream: Tensor, arrays: dict[str, Tensor]) -> Coded:
    return with_arrays(
        header, from_stream(stream, header.format.number.bits, header.shape[-1]), arrays
    )


def with_arrays(header: Header, codes: Tensor, arrays: dict[str, Tensor]) -> Coded:
    """The codes are looked at only if `has_unsound_codes`."""
    numbers = {
        name: _as_bytes(arrays[name]).view(dtype).view(shape)
        for name, (shape, dtype) in _arrays(header).items()
    }
    return require_sound(Coded(header.format, codes, numbers.pop("scaling"), numbers))


def has_unsound_codes(format: WeightFormat) -> bool:
    """Whether a file could hold codes that `require_sound` refuses."""
    return format.bounded or math.isnan(format.number.levels.max())


def require_sound(coded: Coded) -> Coded:
    """Refuse numbers from a file that no fit could have made: kernels assume there are none."""
    number = coded.format.number
    if not (_has_finite_scaling(coded) and all(x.isfinite().all() for x in coded.extras.values())):
        raise ValueError("the weight's scales are damaged: some are NaN or infinite")
    if math.isnan(number.levels.max()) and number.decode(coded.codes).isnan().any():
        raise ValueError("the weight's codes are damaged: some are NaN or infinite")
    if coded.format.bounded and sums_by_sign(number.decode(coded.codes)).max() > BOUND:
        raise ValueError(f"the weight's codes are damaged: four of them sum to more than {BOUND}")
    ramps = coded.extras.get("ramps")
    if ramps is not None and ramp_levels(ramps, number.bits).abs().max() > LARGEST_LEVEL:
        raise ValueError(f"the weight's codebook is damaged: a level is past {LARGEST_LEVEL}")
    if (order := coded.extras.get("permutation")) is not None:
        columns = torch.arange(order.shape[-1], device=order.device)
        if (order.sort().values != columns).any():
            raise ValueError("the weight's permutation is damaged: it leaves out a column")
    return coded


def _has_finite_scaling(coded: Coded) -> bool:
    """Unpacking scale blocks is slower than repacking the codes. A bound mostly spares it."""
    format, records = coded.format, coded.scaling
    if (block := format.scale_block) and records.numel():
        floats = block.floats(records, format.scale_dtype).float()
        if (floats.abs().max() * 512).isfinite():  # no field stands for as much
            return True
    return bool(format.group_scaling(records).isfinite().all())


def _dtype_named(name: object, dtypes: tuple[torch.dtype, ...]) -> torch.dtype:
    return look_up("dtype", name, {dtype_name(dtype): dtype for dtype in dtypes})
