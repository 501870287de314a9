"""Other quantizers' codes and scales as weights of ours, in the smallest format that is exact."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from bitlathe.formats.canonical import Header, require_sound
from bitlathe.formats.catalog import BFLOAT16, FLOAT16
from bitlathe.formats.names import dtype_name
from bitlathe.formats.numbers import Integer, Number
from bitlathe.formats.scale_blocks import MINIFLOAT_BITS, MOST_GROUPS, SLOT_BITS, ScaleBlock
from bitlathe.formats.scheme import Scheme
from bitlathe.formats.streams import from_stream
from bitlathe.formats.weights import Coded, WeightFormat
from bitlathe.integrations.importers.heap import trim_heap
from bitlathe.models.checkpoints.tensor_files import Converted, Readable
from bitlathe.models.recipe import default_skip, obstacle
from bitlathe.models.sites import Site, find_sites

_HALVES = {torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}


def unpacked(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields of each row of int32, which is a little-endian bit stream."""
    if words.dtype != torch.int32 or words.shape[-1] != -(-count * bits // 32):
        raise ValueError(
            f"size mismatch: {dtype_name(words.dtype)} {list(words.shape)} does not hold rows of "
            f"{count} codes of {bits} bits"
        )
    stream = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return from_stream(stream, bits, count)[..., :count]


def scaled(number: Number, codes: Tensor, scales: Tensor, group: int | None) -> Coded:
    """`scales` are `[rows, groups]`."""
    group = _checked_group(codes, scales, group)
    dtype = _narrowest(scales) if group else torch.float32
    return Coded(WeightFormat(number, group, False, dtype), codes, scales.to(dtype)[..., None])


def scaled_twice(number: Number, codes: Tensor, scales: Tensor, unit: Tensor, group: int) -> Coded:
    """For `scales` in e4m3, which are multiples of one float32 `unit`."""
    fields, groups = scales.view(torch.uint8), scales.shape[-1]
    is_sound = bool((fields < (1 << MINIFLOAT_BITS) - 1).all())  # neither negative nor NaN
    if not is_sound or _checked_group(codes, scales, group) is None:
        return scaled(number, codes, scales.float() * unit, group)
    blocks = -(-groups // MOST_GROUPS)
    block = ScaleBlock("minifloats", -(-groups // blocks), MINIFLOAT_BITS, offset=False)
    fields = block.split(fields[..., None])
    scaling = block.pack(fields, unit.float().expand(*fields.shape[:2], 1))
    return Coded(
        WeightFormat(number, group, False, torch.float32, scale_block=block), codes, scaling
    )


def with_zero_points(
    bits: int, codes: Tensor, scales: Tensor, zeros: Tensor, group: int | None
) -> Coded:
    """For weights that are `scale * (code - zero)`."""
    if zeros.shape != scales.shape:
        raise ValueError(
            f"size mismatch: {list(zeros.shape)} zero points, {list(scales.shape)} scales"
        )
    if (zeros == 1 << bits - 1).all():
        return scaled(Integer.of(bits, signed=True), codes, scales, group)
    number, group = Integer.of(bits, signed=False), _checked_group(codes, scales, group)
    if group is None or (dtype := _narrowest(scales)) == torch.float32:
        scaling = torch.stack([scales.float(), -scales.float() * zeros], dim=-1)
        return Coded(WeightFormat(number, group, True, torch.float32), codes, scaling)
    block = ScaleBlock("zero_points", SLOT_BITS // bits, bits)
    floats = block.split(scales.to(dtype)[..., None])[..., 0]
    format = WeightFormat(number, group, True, dtype, scale_block=block)
    return Coded(format, codes, block.pack(block.split(zeros[..., None]), floats))


def grouped_by_index(
    make: Callable[[Tensor, int], Coded], codes: Tensor, group_of: Tensor
) -> Coded:
    """`group_of` names each input's group. Where groups are scattered, the columns are sorted.

    `make` takes the codes in that order, and the size of a group.
    """
    columns = codes.shape[-1]
    groups, order = group_of.flatten().sort(stable=True)
    size = max(1, int((groups == 0).sum()))
    if not torch.equal(groups.long(), torch.arange(columns) // size):
        raise ValueError("its index of groups does not give each input a group, all of one size")
    if torch.equal(order, torch.arange(columns)):
        return make(codes, size)
    coded = make(codes[:, order], size)
    format = replace(coded.format, permuted=True)
    return replace(coded, format=format, extras={"permutation": order.int()})


def group_size(columns: int, groups: int, stated: object = None) -> int:
    """The config's, unless this layer has a size of its own. The last group may be short."""
    if isinstance(stated, int) and stated > 0 and -(-columns // stated) == groups:
        return stated
    if not groups or columns % groups:
        raise ValueError(f"size mismatch: {groups} groups do not divide {columns} inputs")
    return columns // groups


def by_blocks(number: Number, codes: Tensor, scales: Tensor, block: Sequence[int]) -> Coded:
    """With a scale for each block of rows and columns, which every row of it gets."""
    height, width = block
    if height < 1 or len(scales) != -(-len(codes) // height):
        raise ValueError(f"size mismatch: {list(scales.shape)} scales for blocks of {block}")
    return scaled(number, codes, scales[torch.arange(len(codes)) // height], width)


def side_by_side(parts: Sequence[Coded]) -> Coded:
    """The rows of several matrices, or stacks, that meet the same inputs."""
    first = _require_alike(parts)
    if not all(torch.equal(x, part.extras[n]) for part in parts for n, x in first.extras.items()):
        raise ValueError("transformers joins it with a weight whose inputs are in another order")
    codes = torch.cat([part.codes for part in parts], dim=-2)
    return replace(first, codes=codes, scaling=torch.cat([part.scaling for part in parts], dim=-3))


def stacked(parts: Sequence[Coded]) -> Coded:
    first = _require_alike(parts)
    return Coded(
        first.format,
        torch.stack([part.codes for part in parts]),
        torch.stack([part.scaling for part in parts]),
        {name: torch.stack([part.extras[name] for part in parts]) for name in first.extras},
    )


def converted(make: Callable[[], Coded]) -> Converted:
    """A weight that is made only when it is loaded, so that one at a time is unpacked."""

    def described() -> tuple[Header, Coded]:
        trim_heap()
        try:
            coded = require_sound(make())
        except (AttributeError, LookupError, RuntimeError, TypeError) as error:
            raise ValueError(f"its tensors or settings are damaged ({error!r})") from error
        format = coded.format
        scheme = Scheme(
            format.number.name,
            matmul="dequantize" if format.number in _HALVES.values() else "auto",
            group_size=format.group or "row",
            offset=format.offset,
            hadamard=False,
        )
        return Header(tuple(coded.codes.shape), torch.float32, scheme, format), coded

    return Converted(torch.uint8, (), described)


def keeping_halves(model: nn.Module, stored: Mapping[str, Readable]) -> dict[str, Readable]:
    """16-bit matrices, such as an embedding, stay 16 bits wide in a model of another float type."""
    kept = dict(stored)
    for site in find_sites(model):
        for key in (place.key for place in site.places if place.key in stored):
            data, blank = stored[key], site.main.value()
            is_narrower = data.dtype in _HALVES and data.dtype != blank.dtype
            if (
                is_narrower
                and data.shape == blank.shape
                and not (obstacle(site) or default_skip(site))
            ):
                kept[key] = converted(partial(_as_codes, data, site))
    return kept


def _as_codes(data: Readable, site: Site) -> Coded:
    codes = site.arrangement().to_stored(data.mapped()).view(torch.int16).int().bitwise_and_(0xFFFF)
    return scaled(_HALVES[data.dtype], codes, torch.ones(*codes.shape[:-1], 1), None)


def _checked_group(codes: Tensor, scales: Tensor, group: int | None) -> int | None:
    *rows, columns = codes.shape
    if not scales.is_floating_point() or scales.shape != (*rows, -(-columns // (group or columns))):
        raise ValueError(
            f"size mismatch: {dtype_name(scales.dtype)} {list(scales.shape)} are not the scales "
            f"of {list(codes.shape)} weights"
        )
    return group if group and group < columns else None


def _narrowest(scales: Tensor) -> torch.dtype:
    if scales.dtype in _HALVES:
        return scales.dtype
    values = scales.float()
    exact = (dtype for dtype in _HALVES if torch.equal(values.to(dtype).float(), values))
    return next(exact, torch.float32)


def _require_alike(parts: Sequence[Coded]) -> Coded:
    if len(formats := {part.format for part in parts}) > 1:
        names = " and ".join(sorted(map(str, formats)))
        raise ValueError(f"transformers holds weights as one that are stored as {names}")
    return parts[0]
