"""An SDNQ folder, read as if it were a bitlathe checkpoint."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor, nn

from bitlathe.compat.transformers_loading import keys_by_saved_name
from bitlathe.integrations.libraries import TRANSFORMERS, LoadOptions, library_for
from bitlathe.integrations.sdnq.layers import PARTS, Layer
from bitlathe.integrations.sdnq.settings import Settings
from bitlathe.models.checkpoints import folders
from bitlathe.models.checkpoints.tensor_files import Held, Readable, Stored, stored_in
from bitlathe.models.sites import Site, find_sites
from bitlathe.models.wording import trying_to


def translate(
    folder: Path, model: nn.Module | None, options: LoadOptions
) -> tuple[nn.Module, dict[str, Readable]]:
    config = folders.config_with_settings(folder)
    settings = config.pop("quantization_config")
    stored = stored_in(*folders.weight_files(folder))
    if model is None:
        model = library_for(folder, config).adapter.skeleton(folder, config, options)
    return model, dict(_Reading(model, settings, stored).converted())


def refuse_training(folder: Path, *_: object) -> NoReturn:
    raise ValueError(f"{folder} is an sdnq_training checkpoint; convert it for inference first")


@dataclass(frozen=True)
class _Reading:
    model: nn.Module
    settings: Mapping[str, Any]
    stored: dict[str, Stored]  # emptied as it is read

    def converted(self) -> Iterator[tuple[str, Readable]]:
        """Every tensor under the model's own key for it. A layer is quantized if it has a scale."""
        sites = {place.key: site for site in find_sites(self.model) for place in site.places}
        keys = keys_by_saved_name(self.model) if TRANSFORMERS.owns(self.model) else {}
        for prefix in [key.removesuffix("weight") for key in self.stored if key.endswith("weight")]:
            key = keys.get(f"{prefix}weight", f"{prefix}weight")
            if f"{prefix}scale" in self.stored and key in sites:
                names = [name for name in PARTS if prefix + name in self.stored]
                parts = {name: self.stored.pop(prefix + name).mapped() for name in names}
                with trying_to("load", key):
                    data = self._translated(sites[key], key, parts)
                yield key, Held.of(data)
        yield from ((keys.get(key, key), tensor) for key, tensor in self.stored.items())

    def _translated(self, site: Site, key: str, parts: dict[str, Tensor]) -> Tensor:
        try:
            return Layer(site, Settings.of(key, self.settings), parts).converted()
        except (AttributeError, LookupError, RuntimeError, TypeError) as error:
            raise ValueError(f"its tensors or settings are damaged ({error})") from error
