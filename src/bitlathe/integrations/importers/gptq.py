"""GPTQ, as AutoGPTQ, GPTQModel, optimum and auto-round write it.

qweight    [inputs * bits / 32, outputs]     codes, packed along the inputs
qzeros     [groups, outputs * bits / 32]     zero points, packed along the outputs
scales     [groups, outputs]
g_idx      [inputs]                          each input's group, scattered by `desc_act`
"""

import warnings

import torch
from torch import Tensor

from bitlathe.formats.weights import Coded
from bitlathe.integrations.importers.layers import Importer, Layer, Settings
from bitlathe.integrations.importers.weights import (
    group_size,
    grouped_by_index,
    unpacked,
    with_zero_points,
)


def _format_of(settings: Settings) -> str:
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()


def _check(settings: Settings) -> None:
    name = "marlin" if settings.get("is_marlin_format") else _format_of(settings)
    if name not in ("gptq", "gptq_v2"):
        raise ValueError(f"bitlathe reads GPTQ in the formats gptq and gptq_v2, not {name}")


def _read(layer: Layer) -> Coded:
    words, scales = layer.tensors["qweight"].T, layer.tensors["scales"].T
    bits = words.shape[1] * 32 // layer.columns  # a layer may differ from what the config says
    if not 2 <= bits <= 8:
        raise ValueError(f"size mismatch: {list(words.shape)} words for {layer.columns} inputs")
    codes, zeros = unpacked(words, bits, layer.columns), _zero_points(layer, bits).T

    def make(codes: Tensor, size: int) -> Coded:
        return with_zero_points(bits, codes, scales, zeros, size)

    if "g_idx" in layer.tensors:
        return grouped_by_index(make, codes, layer.tensors["g_idx"])
    return make(codes, group_size(layer.columns, scales.shape[1], layer.settings.get("group_size")))


def _zero_points(layer: Layer, bits: int) -> Tensor:
    """The format `gptq` stores each less 1, so it has no proper place for a zero point of 0."""
    stored, top = unpacked(layer.tensors["qzeros"], bits, layer.rows), (1 << bits) - 1
    if _format_of(layer.settings) == "gptq_v2":
        return stored
    if (stored == top).any():
        warnings.warn(
            "this GPTQ checkpoint has zero points of 0, which some writers store wrongly; "
            "the format gptq_v2 has no such doubt",
            stacklevel=1,
        )
    return torch.where(stored == top, 0, stored + 1)


IMPORTER = Importer(("qweight", "qzeros", "scales", "g_idx"), _read, _check)
