"""Reading stored tensors into a model.

`Reading` is what every way of loading shares. `load_into` also copies the plain tensors, which
`from_pretrained` does by itself.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn

from bitlathe.compat.torch import relist_parameters
from bitlathe.compat.transformers_loading import unsaved_keys
from bitlathe.formats.canonical import Header
from bitlathe.formats.names import dtype_name, look_up
from bitlathe.formats.weights import FLOAT_DTYPES
from bitlathe.models.checkpoints.packed_copies import PackedCopy
from bitlathe.models.checkpoints.sharding import Sharding
from bitlathe.models.checkpoints.tensor_files import Converted, Readable, Stored
from bitlathe.models.convert import REASONS
from bitlathe.models.recipe import default_skip, obstacle
from bitlathe.models.sites import Site, find_sites
from bitlathe.models.wording import first_and_more, trying_to
from bitlathe.nn._weight import (
    QuantizedWeight,
    as_parameter,
    header_for,
    weight_from_bytes,
    weight_from_coded,
)
from bitlathe.ops._qweight import QWeight

# The float type that loaded tensors get: one for all, or the one that each has in either place.
Types = torch.dtype | Literal["model", "stored"]


class Reading:
    """Stored tensors, under the model's keys, matched with the places that they belong in."""

    def __init__(self, model: nn.Module, stored: Mapping[str, Readable], mesh: object) -> None:
        self._model, self.stored = model, stored
        self._sharding = None if mesh is None else Sharding(model, mesh)
        self.sites = _sites_by_key(model, set(stored))
        self.quantized = {
            key: site
            for key, site in self.sites.items()
            if stored[key].dtype == torch.uint8 and not obstacle(site)
        }
        self.plain = {key: data for key, data in stored.items() if key not in self.quantized}
        self._headers: dict[str, Header] = {}

    def header(self, key: str) -> Header:
        if key not in self._headers:
            with trying_to("load", key):
                arrangement = self.quantized[key].arrangement()
                self._headers[key] = header_for(self.stored[key].mapped(), arrangement)
        return self._headers[key]

    def unfilled(self) -> dict[str, Tensor]:
        """The model's tensors, buffers that are never saved included, that nothing stored fills."""
        state = self._model.state_dict(keep_vars=True)
        filled = {id(state[key]) for key in self.plain if key in state}
        places = (place for site in self.quantized.values() for place in site.places)
        quantized = {key for place in places for key in place.state_keys(state)}
        tensors = dict(self._model.named_buffers()) | state
        return {k: v for k, v in tensors.items() if id(v) not in filled and k not in quantized}

    def read(self, key: str, dtype: torch.dtype | None, device: torch.device) -> Tensor | None:
        """The weight, standing for `dtype` or else its stored type. None if it is to be divided."""
        data, arrangement = self.stored[key], self.quantized[key].arrangement()
        dtype = dtype or self.header(key).dtype
        if device.type == "cpu" and key in self._shared:
            qweight = QWeight(replace(self.header(key), dtype=dtype), self._shared[key])
            return as_parameter(QuantizedWeight(qweight, arrangement))
        with trying_to("load", key):
            if self._sharding and self._sharding.divides(key):
                self._sharding.take(key, data.mapped(), dtype)
                return None
            if isinstance(data, Converted):
                weight = weight_from_coded(*data.make(), arrangement)
            else:
                weight = weight_from_bytes(data.mapped(), arrangement)
        return as_parameter(weight._converted(dtype, device))

    @cached_property
    def _shared(self) -> dict[str, Tensor]:
        """The weights' packed bytes, if they can be mapped from the cache folder."""
        in_files = {k: x for k in self.quantized if isinstance(x := self.stored[k], Stored)}
        if self._sharding or len(in_files) < len(self.quantized):
            return {}

        def pack(key: str) -> Tensor:
            with trying_to("load", key):
                return QWeight._from_canonical(in_files[key].mapped())._buffer

        return PackedCopy(in_files, {key: self.header(key) for key in in_files}).buffers(pack)

    def verify_plain(self) -> None:
        for data in self.plain.values():
            data.verify()

    def finish(self) -> None:
        """Call it when all tensors are in place."""
        if self._sharding:
            self._sharding.apply()
        for site in find_sites(self._model):
            place = site.main
            if not isinstance(place.value(), QuantizedWeight):
                reason = obstacle(site) or default_skip(site) or "the checkpoint has it in float"
                vars(place.module).setdefault(REASONS, {})[place.attribute] = reason


def load_into(model: nn.Module, stored: Mapping[str, Readable], mesh: object, types: Types) -> None:
    """Read and check everything, and only then change the model."""
    reading, state = Reading(model, stored, mesh), model.state_dict(keep_vars=True)
    for key, data in reading.plain.items():
        require_fit(key, data, state.get(key))
    _require_complete(model, state, reading.unfilled())
    weights = {}
    for key, site in reading.quantized.items():
        current = site.main.value()
        device = torch.device("cpu") if current.is_meta else current.device
        weights[site] = reading.read(key, _type_for(current, types), device)
    reading.verify_plain()

    for site, weight in weights.items():
        if weight is not None:
            site.assign(weight)
    for module in model.modules():
        relist_parameters(module)
    for key, data in reading.plain.items():
        dtype = _type_for(state[key], types) or data.dtype
        fill(state[key], data.mapped(), dtype, reading.sites.get(key))
    reading.finish()


def require_fit(key: str, data: Readable, target: object) -> None:
    if not isinstance(target, Tensor):
        raise ValueError(f"the checkpoint has {key}, which the model has no place for")
    if nn.parameter.is_lazy(target):
        raise ValueError(f"cannot load {key}: run the model once, so that its lazy layers exist")
    if data.shape != target.shape or data.dtype.is_floating_point != target.is_floating_point():
        raise ValueError(
            f"cannot load {key}: size mismatch: the checkpoint has {dtype_name(data.dtype)} "
            f"{list(data.shape)} and the model {dtype_name(target.dtype)} {list(target.shape)}"
        )


def fill(target: Tensor, data: Tensor, dtype: torch.dtype, site: Site | None = None) -> None:
    """Fill `target` itself, so that whatever shares it follows. The data may be a mapped file."""
    if isinstance(target, QuantizedWeight) and site is not None:
        device = "cpu" if target.is_meta else target.device
        site.assign(nn.Parameter(data.to(device, dtype, copy=True)))
    elif target.is_meta:
        values = data.to(dtype, copy=True)
        is_parameter = isinstance(target, nn.Parameter)
        swap = nn.Parameter(values, target.requires_grad) if is_parameter else values
        torch.utils.swap_tensors(target, swap)
    else:
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            if dtype == target.dtype:
                target.copy_(data)
            else:
                target.data = data.to(target.device, dtype, copy=True)


def restore_buffer_types(model: nn.Module, types: object) -> None:
    """Cast the buffers that a model computes for itself as they were cast in the one saved."""
    if not isinstance(types, Mapping):
        raise ValueError(f"the quantization config is damaged: its buffer types are {types!r}")
    named = {dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}
    for key, buffer in model.named_buffers():
        if key in types and buffer.is_floating_point():
            buffer.data = buffer.to(look_up("dtype", types[key], named))


def _type_for(current: Tensor, types: Types) -> torch.dtype | None:
    """None for the type that it is stored in."""
    if types == "model" or not current.is_floating_point():
        return current.dtype
    return types if isinstance(types, torch.dtype) else None


def _sites_by_key(model: nn.Module, stored: set[str]) -> dict[str, Site]:
    """A tied weight that is stored under several names is no longer tied."""
    sites = {}
    for site in find_sites(model):
        own = [place for place in site.places if place.key in stored]
        for place in own[1:]:
            sites[place.key] = Site((place,))
        if own:
            sites[own[0].key] = Site(tuple(place for place in site.places if place not in own[1:]))
    return sites


def _require_complete(model: nn.Module, state: dict[str, Any], unfilled: dict[str, Tensor]) -> None:
    spared = unsaved_keys(model)
    needed = {key: tensor for key, tensor in unfilled.items() if key not in spared}
    if missing := [key for key in needed if key in state]:
        raise ValueError(
            f"the checkpoint is missing {first_and_more(missing)}, which the model needs"
        )
    for key, buffer in needed.items():
        if buffer.is_meta:
            raise ValueError(
                f"the buffer {key} is on the meta device and checkpoints do not hold it; "
                "build the model with real buffers"
            )
