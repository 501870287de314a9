"""Checkpoints of transformers or diffusers in which a layer's weight has become several tensors."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe.compat.transformers_loading import keys_by_saved_name
from bitlathe.formats.weights import Coded
from bitlathe.integrations.importers.weights import converted, keeping_halves, side_by_side, stacked
from bitlathe.integrations.libraries import TRANSFORMERS, LoadOptions, library_for
from bitlathe.models.checkpoints import folders
from bitlathe.models.checkpoints.tensor_files import Readable, Stored, stored_in
from bitlathe.models.sites import Place, find_sites
from bitlathe.models.wording import listed

Settings = Mapping[str, Any]  # the checkpoint's `quantization_config`

# How activations and the cache were rounded. bitlathe has its own routes for that.
_FOR_ACTIVATIONS = (
    *(f"{side}_scale" for side in ("input", "input_global", "output", "activation", "q", "k", "v")),
    *(f"{side}_zero_point" for side in ("input", "output")),
)
# Files hold each expert's matrices apart, and transformers stacks them.
_EXPERT_MATRICES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclass(frozen=True)
class Layer:
    """What a file holds in place of one matrix of `rows` outputs and `columns` inputs."""

    tensors: Mapping[str, Tensor]  # by their names within the layer
    rows: int
    columns: int
    settings: Settings


@dataclass(frozen=True)
class Importer:
    parts: Collection[str]  # the names of all tensors that `read` understands
    read: Callable[[Layer], Coded]
    check: Callable[[Settings], None] = lambda _: None  # refuses what `read` would misread

    def translate(
        self, folder: Path, model: nn.Module | None, options: LoadOptions
    ) -> tuple[nn.Module, dict[str, Readable]]:
        config = folders.config_with_settings(folder)
        settings = config.pop("quantization_config")
        self.check(settings)
        stored = stored_in(*_weight_files(folder))
        if model is None:
            model = library_for(folder, config).adapter.skeleton(
                folder, config, options.in_float32()
            )
        own_keys = keys_by_saved_name(model) if TRANSFORMERS.owns(model) else {}
        weights = dict(self._take_weights(model, stored, own_keys, settings))
        floats = _needed(model, {own_keys.get(key, key): data for key, data in stored.items()})
        return model, keeping_halves(model, floats) | weights

    def _take_weights(
        self, model: nn.Module, stored: dict[str, Stored], own_keys: dict[str, str], settings: Any
    ) -> Iterator[tuple[str, Readable]]:
        """Their tensors are taken out of `stored`."""
        saved_keys = {own: saved for saved, own in own_keys.items()}

        def take(layer: str, rows: int, columns: int) -> Callable[[], Coded] | None:
            names = [name for name in self.parts if f"{layer}.{name}" in stored]
            if names in ([], ["weight"]):
                return None
            parts = {name: stored.pop(f"{layer}.{name}") for name in names}
            return partial(self._read, parts, rows, columns, settings)

        for site in find_sites(model):
            *stack, rows, columns = site.arrangement().stored
            for place in site.places:
                if stack:
                    make = _experts(take, place, stack[0], rows, columns)
                else:
                    layer = saved_keys.get(place.key, place.key).removesuffix(".weight")
                    make = take(layer, rows, columns)
                if make is not None:
                    yield place.key, converted(make)

    def _read(self, parts: dict[str, Stored], rows: int, columns: int, settings: Settings) -> Coded:
        tensors = {name: part.mapped() for name, part in parts.items()}
        return self.read(Layer(tensors, rows, columns, settings))


def _experts(
    take: Callable[[str, int, int], Any], place: Place, count: int, rows: int, columns: int
) -> Callable[[], Coded] | None:
    names = _EXPERT_MATRICES.get(place.attribute, ())
    experts = [
        [take(f"{place.path}.{expert}.{name}", rows // len(names), columns) for name in names]
        for expert in range(count)
    ]
    if not names or not all(map(all, experts)):
        return None
    return lambda: stacked([side_by_side([make() for make in expert]) for expert in experts])


def _weight_files(folder: Path) -> list[Path]:
    """Early GPTQ writers gave their one file a name of their own."""
    files = list(folder.glob("*.safetensors"))
    has_index = any(folder.glob("*.index.json"))
    return files if len(files) == 1 and not has_index else folders.weight_files(folder)


def _needed(model: nn.Module, stored: dict[str, Stored]) -> dict[str, Stored]:
    """Without those that the model has no place for and does not need. Any others get refused."""
    stray = stored.keys() - model.state_dict(keep_vars=True).keys()
    unused = sorted(key for key in stray if key.rpartition(".")[2] in _FOR_ACTIVATIONS)
    if unused:
        warnings.warn(
            f"bitlathe rounds activations in its own way, so it does not use {listed(unused)}",
            stacklevel=1,
        )

    def says_nothing(key: str) -> bool:
        """Some writers give every layer a bias, and old ones saved the rotary frequencies."""
        is_zero_bias = key.endswith(".bias") and not torch.any(stored[key].mapped())
        return is_zero_bias or key.endswith("rotary_emb.inv_freq")

    dropped = {*unused, *filter(says_nothing, stray)}
    return {key: data for key, data in stored.items() if key not in dropped}
