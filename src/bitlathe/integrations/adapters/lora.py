"""What the LoRAs on one layer make of its weight and bias, as PEFT's forward pass has it."""

from typing import Any

import torch
from torch import Tensor, nn

from bitlathe.compat.peft import LORA_CLASSES
from bitlathe.fit.updates import Update
from bitlathe.formats.canonical import Header, require_sound
from bitlathe.models.sites import Site, find_sites
from bitlathe.nn._weight import QuantizedWeight, as_parameter
from bitlathe.ops._qweight import QWeight


def merged_parameters(lora: Any, layer: Any) -> dict[str, Tensor]:
    """New parameters for the layer under these adapters. `lora` is PEFT's module of layers."""
    if type(layer) not in [getattr(lora, name) for name in LORA_CLASSES]:
        raise ValueError(
            f"it is a {type(layer).__module__}.{type(layer).__name__}, and only LoRA and DoRA on "
            "linear layers, embeddings and convolutions can be merged into quantized weights"
        )
    names = [name for name in layer.active_adapters if name in layer.r]
    if layer.disable_adapters:
        raise ValueError("its adapters are disabled; enable them, or drop them with unload()")
    if layer.merged or not names:
        return {}
    base = layer.get_base_layer()
    site = _site_of(base)
    weight = site.main.value()
    update, shift = _update_of(layer, names, site)
    parts = update.up, update.down, update.row_scales, update.column_scales, shift
    if not all(part.isfinite().all() for part in parts if part is not None):
        raise ValueError("its adapter holds NaN or infinity")
    merged = {"weight": _updated(site, update)}
    if shift is not None:
        merged["bias"] = nn.Parameter((base.bias + shift).to(weight.dtype), requires_grad=False)
    return merged


def _site_of(base: nn.Module) -> Site:
    site = next((each for each in find_sites(base) if each.main.key == "weight"), None)
    if site is None or "weight" not in base._parameters:
        raise ValueError(f"the weight of its {type(base).__name__} is not a plain parameter")
    if site.main.value().is_meta:
        raise ValueError("its weight is offloaded, or on the meta device")
    if getattr(base, "groups", 1) > 1:
        raise ValueError("its adapter mixes the groups of a grouped convolution")
    return site


def _update_of(layer: Any, names: list[str], site: Site) -> tuple[Update, Tensor | None]:
    """Also what is added to the bias. Each DoRA scales the adapters that come before it too."""
    rows, columns = site.arrangement().stored
    nothing = torch.zeros(0, device=site.main.value().device)
    update, shift = Update(nothing.view(0, rows), nothing.view(0, columns)), None
    for name in names:
        is_dora = layer.use_dora.get(name, False)
        if name in layer.lora_variant and not is_dora:
            variant = type(layer.lora_variant[name]).__name__
            raise ValueError(f"its adapter {name!r} is a {variant}, and not plain LoRA or DoRA")
        up, down = _factors(layer, name, site)
        update = update.plus(up, down)
        if layer.lora_bias.get(name):
            if getattr(site.main.module, "bias", None) is None:
                raise ValueError("its adapter has a bias, and the layer has none to add it to")
            own = layer.lora_B[name].bias.float() * layer.scaling[name]
            shift = own if shift is None else shift + own
        if is_dora:  # an embedding has a magnitude for each column, and any other for each row
            adapted, is_table = _floats(site).addmm(up.T, down), site.main.kind.lookup
            magnitudes = layer.lora_magnitude_vector[name].weight.float().flatten()
            scales = magnitudes / torch.linalg.vector_norm(adapted, dim=0 if is_table else 1)
            update = update.times_columns(scales) if is_table else update.times_rows(scales)
            shift = None if shift is None else shift * scales
    return update, shift


def _factors(layer: Any, name: str, site: Site) -> tuple[Tensor, Tensor]:
    """`[rank, rows]` and `[rank, columns]` of the stored matrix, with the adapter's scale."""
    if site.main.kind.lookup:
        up, down = layer.lora_embedding_A[name], layer.lora_embedding_B[name].T
    else:  # a filter's columns are its taps, each with all of its inputs
        up = layer.lora_B[name].weight.flatten(1).T
        down = layer.lora_A[name].weight.movedim(1, -1).flatten(1)
    return up.float() * layer.scaling[name], down.float()


def _floats(site: Site) -> Tensor:
    weight = site.main.value()
    if isinstance(weight, QuantizedWeight):
        return weight._qweight.dequantize(torch.float32)
    return site.arrangement().to_stored(weight).to(torch.promote_types(weight.dtype, torch.float32))


def _updated(site: Site, update: Update) -> Tensor:
    weight, arrangement = site.main.value(), site.arrangement()
    if not isinstance(weight, QuantizedWeight):
        values = arrangement.to_logical(update.of_floats(_floats(site))).to(weight.dtype)
        return nn.Parameter(values.contiguous(), weight.requires_grad)
    old = weight._qweight
    coded = require_sound(update.of_codes(old._layout.unpack(old._buffer)))
    header = Header(old._header.shape, old.dtype, old.scheme, coded.format)
    return as_parameter(QuantizedWeight(QWeight._from_coded(header, coded), weight._arrangement))
