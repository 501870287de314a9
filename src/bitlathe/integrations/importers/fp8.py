"""FP8 with a scale for each block of the matrix, as in DeepSeek-V3 and transformers' `fp8`.

Weights are multiplied by `weight_scale_inv`, despite its name.
"""

import torch
from torch import Tensor

from bitlathe.formats.catalog import NUMBERS
from bitlathe.formats.names import dtype_name
from bitlathe.formats.numbers import Number
from bitlathe.formats.weights import POWER_OF_TWO, Coded
from bitlathe.integrations.importers.layers import Importer, Layer
from bitlathe.integrations.importers.weights import by_blocks, scaled

_SCALES = ("weight_scale_inv", "weight_scale")


def float8_codes(weight: Tensor) -> tuple[Number, Tensor]:
    name = dtype_name(weight.dtype)
    if not name.startswith("float8") or name not in NUMBERS:
        raise ValueError(f"it has scales, but its weights are {name}")
    return NUMBERS[name], weight.view(torch.uint8)


def as_floats(scales: Tensor) -> Tensor:
    """Files hold powers of two as bytes."""
    return (scales.view(POWER_OF_TWO) if scales.dtype == torch.uint8 else scales).float()


def _read(layer: Layer) -> Coded:
    number, codes = float8_codes(layer.tensors["weight"])
    (scales,) = (as_floats(layer.tensors[name]) for name in _SCALES if name in layer.tensors)
    if scales.numel() > 1 and (block := layer.settings.get("weight_block_size")):
        return by_blocks(number, codes, scales, block)
    return scaled(number, codes, scales.reshape(-1, 1).expand(layer.rows, 1), None)


IMPORTER = Importer(("weight", *_SCALES), _read)
