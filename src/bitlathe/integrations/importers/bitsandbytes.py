"""bitsandbytes' NF4.

Codes run over the flattened matrix, the high nibble first, in blocks that ignore the ends of rows.
Each block has a scale, its `absmax`. With double quantization that is itself a byte, which stands
for `nested_quant_map[byte] * nested_absmax + nested_offset`.
"""

import json
import math
from typing import Any

import torch
from torch import Tensor

from bitlathe.formats.catalog import NUMBERS
from bitlathe.formats.weights import Coded
from bitlathe.integrations.importers.layers import Importer, Layer, Settings
from bitlathe.integrations.importers.weights import scaled

_NF4 = NUMBERS["nf4"]
_STATE = "quant_state.bitsandbytes__nf4"
_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map", _STATE)


def _check(settings: Settings) -> None:
    is_8_bit = settings.get("load_in_8bit") or settings.get("_load_in_8bit")
    kind = "LLM.int8" if is_8_bit else settings.get("bnb_4bit_quant_type", "nf4")
    if kind != "nf4":
        raise ValueError(f"of bitsandbytes' formats bitlathe reads nf4, not {kind}")


def _block_scales(tensors: dict[str, Tensor], state: dict[str, Any]) -> Tensor:
    absmax = tensors["absmax"]
    if "nested_absmax" not in tensors:
        return absmax
    outer = tensors["nested_absmax"][torch.arange(len(absmax)) // state["nested_blocksize"]]
    scales: Tensor = tensors["nested_quant_map"][absmax.long()] * outer + state["nested_offset"]
    return scales


def _read(layer: Layer) -> Coded:
    tensors = {name.removeprefix("weight."): tensor for name, tensor in layer.tensors.items()}
    state = json.loads(tensors[_STATE].numpy().tobytes())
    shape, count, size = [layer.rows, layer.columns], layer.rows * layer.columns, state["blocksize"]
    pairs, scales = tensors["weight"].flatten().view(torch.uint8), _block_scales(tensors, state)
    if state["shape"] != shape or size < 1 or len(scales) != -(-count // size):
        raise ValueError(f"size mismatch: the stored weight is {state['shape']}, not {shape}")
    if not torch.equal(tensors["quant_map"].float(), torch.from_numpy(_NF4.levels)):
        raise ValueError("its table of levels is not that of NF4")
    codes = torch.stack([pairs >> 4, pairs & 15], dim=-1).flatten()[:count].view(shape)
    group = math.gcd(size, layer.columns)  # the longest run that stays within a row and a block
    blocks = torch.arange(0, count, group) // size
    return scaled(_NF4, codes, scales[blocks].view(layer.rows, -1), group)


IMPORTER = Importer(("weight", *(f"weight.{part}" for part in _PARTS)), _read, _check)
