"""What both libraries need while `from_pretrained` fills a skeleton, one tensor at a time."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe.compat.torch import BoundHook
from bitlathe.formats.scheme import Scheme
from bitlathe.models.checkpoints.loading import note_stored_floats, read_site
from bitlathe.models.checkpoints.sharding import Sharding
from bitlathe.models.checkpoints.tensor_files import stored_in
from bitlathe.models.convert import note_reasons, quantize_site, warn_if_mostly_float
from bitlathe.models.recipe import Recipe, decide, obstacle
from bitlathe.models.report import sizes
from bitlathe.models.sites import Site, adapt, find_sites
from bitlathe.models.wording import first_and_more
from bitlathe.nn._hooks import quantized_parameters


class Loading:
    """With a recipe it quantizes float tensors. Without, it reads a quantized checkpoint."""

    def __init__(
        self, model: nn.Module, recipe: Recipe | None, files: Iterable[Any], mesh: object = None
    ) -> None:
        self._model = model
        self._stored = stored_in(*map(Path, files)) if recipe is None else {}
        self._sharding = None if mesh is None else Sharding(model, mesh)
        sites = find_sites(model)
        self._drop_ingredients(sites)
        self._decisions = None if recipe is None else decide(model, recipe)
        choices: Mapping[Site, Scheme | str | None]
        choices = self._decisions or {site: None for site in sites if not obstacle(site)}
        self._sites = {
            place.key: (site, choice)
            for site, choice in choices.items()
            if not isinstance(choice, str)
            for place in site.places
        }

    def _drop_ingredients(self, sites: list[Site]) -> None:
        """A computed weight, such as one under weight norm, is stored as its quantized value."""
        for site in sites:
            place = site.main
            if place.key in self._stored and place.attribute not in place.module._parameters:
                site.assign(nn.Parameter(torch.empty_like(place.value(), device="meta")))

    def weight_keys(self) -> list[str]:
        """Of the weights that may end up quantized."""
        return list(self._sites)

    def wants(self, key: str, value: Tensor | None = None) -> bool:
        stored_in_float = (
            self._decisions is None and value is not None and value.dtype != torch.uint8
        )
        return key in self._sites and not stored_in_float

    def convert(self, key: str, value: Tensor) -> Tensor:
        site, scheme = self._sites[key]
        if scheme is not None:
            return quantize_site(site, value, scheme)
        # What is read through the library's mapping stays resident until all has been loaded.
        if (stored := self._stored.get(key)) and stored.shape == value.shape:
            value = stored.mapped().to(value.device)
        if self._sharding and self._sharding.take(key, value):
            return self._model.get_parameter(key)  # the layer is replaced at the end
        return read_site(site, value)

    def place(self, key: str, value: Tensor) -> None:
        path, _, name = key.rpartition(".")
        setattr(self._model.get_submodule(path), name, self.convert(key, value))

    def finish(self) -> None:
        if self._sharding:
            self._sharding.apply()
        for module in self._model.modules():
            if quantized_parameters(module):
                adapt(module)
        if self._decisions is None:
            note_stored_floats(self._model)
            return
        for site, choice in self._decisions.items():
            if isinstance(choice, str):
                continue
            place = site.main
            if place.attribute not in place.module._parameters:  # it is computed
                site.assign(quantize_site(site, place.value(), choice))
            elif place.attribute not in quantized_parameters(place.module):
                self._decisions[site] = "it is new, so it is left to be trained"
        note_reasons(self._decisions)
        warn_if_mostly_float(self._decisions)


def correct_footprint(model: nn.Module) -> None:
    """The libraries multiply a weight's elements by the size of the float type it stands for."""
    vars(model)["get_memory_footprint"] = BoundHook(_footprint, model)


def _footprint(model: nn.Module, return_buffers: bool = True) -> int:
    return sizes([*model.parameters(), *(model.buffers() if return_buffers else ())])[0]


def require_safetensors(files: Iterable[Any], folder: str | None = None) -> None:
    """Refuse pickles, and shards that an index has placed outside the checkpoint's folder."""
    paths = [Path(file) for file in files]
    for path in paths:
        if path.suffix != ".safetensors":
            raise ValueError(f"{path} is not a safetensors file; a checkpoint holds no others")
        inside = path.parent == paths[0].parent
        if folder and Path(folder).is_dir():
            inside = Path(os.path.normpath(path.absolute())).is_relative_to(
                os.path.normpath(Path(folder).absolute())
            )
        if not inside:
            raise ValueError(f"the checkpoint's index names {path}, which is outside its folder")


def require_no_offload(device_map: object) -> None:
    places = set(device_map.values()) if isinstance(device_map, Mapping) else set()
    if "disk" in places or ("cpu" in places and len(places) > 1):
        raise ValueError("quantized weights cannot be offloaded; give a device_map without that")


def require_complete(folder: Path, found: Mapping[str, Any]) -> None:
    """The libraries fill a missing weight with random numbers, and only log it."""
    for key, stored, needed in found["mismatched_keys"]:
        raise ValueError(f"cannot load {key}: size mismatch: {list(stored)} is not {list(needed)}")
    for problem, words in (("missing_keys", "is missing"), ("unexpected_keys", "has a stray")):
        if keys := sorted(found[problem]):
            raise ValueError(f"the checkpoint in {folder} {words} {first_and_more(keys)}")
