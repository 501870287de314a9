"""compressed-tensors, which llm-compressor writes.

weight_packed        int32: signed codes plus half their range, packed along the inputs;
                     or uint8: pairs of fp4, the even input in the low nibble
weight               in place of that: int8 or fp8
weight_scale         for the tensor, each output, each group or each block
weight_global_scale  for the tensor, which the others are divided by
weight_zero_point    as the scales, and packed along the outputs if the codes are packed
weight_g_idx         each input's group, in older files whose groups are scattered
"""

from typing import Any

import torch
from torch import Tensor

from bitlathe.formats.catalog import number_named
from bitlathe.formats.numbers import Integer, Number
from bitlathe.formats.streams import from_stream
from bitlathe.formats.weights import Coded
from bitlathe.integrations.importers.fp8 import as_floats, float8_codes
from bitlathe.integrations.importers.layers import Importer, Layer, Settings
from bitlathe.integrations.importers.weights import (
    by_blocks,
    group_size,
    grouped_by_index,
    scaled,
    scaled_twice,
    unpacked,
    with_zero_points,
)

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_PARTS = ("packed", "scale", "zero_point", "g_idx", "shape", "global_scale")


def _groups(settings: Settings) -> list[dict[str, Any]]:
    groups = settings.get("config_groups")
    values = groups.values() if isinstance(groups, dict) else ()
    return [group for group in values if isinstance(group, dict)]


def _check(settings: Settings) -> None:
    if settings.get("transform_config"):
        raise ValueError("bitlathe cannot apply the transforms of this compressed-tensors model")
    for holder in (settings, *_groups(settings)):
        if (name := holder.get("format")) not in (None, "mixed-precision", *_FORMATS):
            raise ValueError(f"bitlathe does not read the compressed-tensors format {name}")


def _stated(layer: Layer, name: str) -> list[Any]:
    """What any group of layers has for this setting. A layer's tensors tell which is its own."""
    weights = (group.get("weights") or {} for group in _groups(layer.settings))
    return [each[name] for each in weights if each.get(name)]


def _codes(layer: Layer) -> tuple[Number, Tensor]:
    stored = layer.tensors["weight_packed" if "weight_packed" in layer.tensors else "weight"]
    if stored.dtype == torch.uint8:
        return number_named("fp4"), from_stream(stored, 4, layer.columns)
    if stored.dtype == torch.int8:
        return number_named("int8"), stored.view(torch.uint8) ^ 0x80
    if stored.dtype != torch.int32:
        return float8_codes(stored)
    for bits in _stated(layer, "num_bits"):
        if 2 <= bits <= 8 and stored.shape[-1] == -(-layer.columns * bits // 32):
            return Integer.of(bits, signed=True), unpacked(stored, bits, layer.columns)
    raise ValueError(f"size mismatch: no num_bits in the config gives {list(stored.shape)} words")


def _read(layer: Layer) -> Coded:
    tensors, (number, codes) = layer.tensors, _codes(layer)
    stored, divisor = tensors["weight_scale"], tensors.get("weight_global_scale", torch.ones(()))
    scales = as_floats(stored) / divisor
    scales, zeros = torch.atleast_2d(scales), tensors.get("weight_zero_point")
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = unpacked(zeros.T, number.bits, layer.rows).T
    elif zeros is not None and zeros.float().any():
        zeros = zeros.float().view(scales.shape) + (1 << number.bits - 1)
    else:
        zeros = None
    is_by_blocks = len(scales) != layer.rows and scales.numel() > 1
    if zeros is not None and (is_by_blocks or not isinstance(number, Integer)):
        raise ValueError("bitlathe reads zero points only for integers that are not in blocks")
    if is_by_blocks:
        return by_blocks(number, codes, scales, _stated(layer, "block_structure")[0])
    scales = scales.expand(layer.rows, -1)

    def make(codes: Tensor, size: int) -> Coded:
        if zeros is None and stored.dtype == torch.float8_e4m3fn and stored.shape == scales.shape:
            return scaled_twice(number, codes, stored, 1 / divisor.float(), size)
        if zeros is None:
            return scaled(number, codes, scales, size)
        return with_zero_points(number.bits, codes, scales, zeros.expand_as(scales), size)

    if "weight_g_idx" in tensors and (tensors["weight_g_idx"] >= 0).all():  # -1 means unused
        return grouped_by_index(make, codes, tensors["weight_g_idx"])
    stated = next(iter(_stated(layer, "group_size")), None)
    return make(codes, group_size(layer.columns, scales.shape[1], stated))


IMPORTER = Importer(("weight", *(f"weight_{part}" for part in _PARTS)), _read, _check)
