"""Writing a model that is in memory as a checkpoint."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from bitlathe.formats.scheme import Scheme
from bitlathe.models.checkpoints import folders
from bitlathe.models.checkpoints.folders import Folder
from bitlathe.models.checkpoints.staging import staged
from bitlathe.models.convert import is_quantized
from bitlathe.models.libraries import Library, library_of
from bitlathe.models.recipe import Recipe
from bitlathe.models.sites import find_sites
from bitlathe.nn._parallel import require_whole
from bitlathe.nn._weight import QuantizedWeight


class Extra(Protocol):
    def save_pretrained(self, folder: str, /) -> object: ...


def save(
    model: nn.Module, folder: Folder, *, overwrite: bool = False, extras: Iterable[Extra] = ()
) -> None:
    """Write the model to `folder`, which must be new or empty. A failed save changes nothing.

    Args:
        overwrite: Replace a checkpoint that is already there. Its other files are kept.
        extras: Tokenizers and the like, whose `save_pretrained` is part of the same save.
    """
    recipe = usual_recipe(model)
    extras = list(extras) if isinstance(extras, Iterable) else [extras]
    if not all(hasattr(extra, "save_pretrained") for extra in extras):
        raise TypeError("extras must be objects with a save_pretrained method, such as tokenizers")
    require_whole(model)
    for key, value in model.state_dict(keep_vars=True).items():
        if not isinstance(value, Tensor):
            raise ValueError(f"cannot save {key}: a checkpoint holds only tensors")
        if value.is_meta:
            raise ValueError(f"cannot save {key}: it is on the meta device, so it has no values")
    with staged(folder, overwrite=overwrite) as staging:
        try:
            if library := library_of(model):
                _save_pretrained(library, model, staging)
            else:
                save_file(_tensors_of(model), staging / folders.WEIGHTS, metadata={"format": "pt"})
                config = {"quantization_config": folders.quantization_config(recipe)}
                (staging / folders.CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        except SafetensorError as error:
            raise OSError(f"cannot write the weights to {folder}: {error}") from error
        for extra in extras:
            extra.save_pretrained(str(staging))


def _save_pretrained(library: Library, model: Any, folder: Path) -> None:
    if getattr(model, "quantization_method", None) != folders.METHOD:
        library.attach(model, usual_recipe(model))
    try:
        model.save_pretrained(folder)
    finally:
        if not is_quantized(model):  # or its own later saves would claim to be quantized
            library.attach(model, None)


def usual_recipe(model: nn.Module) -> Recipe:
    """For the config's readers: the scheme that most layers have. Each weight states its own."""
    values = (site.main.value() for site in find_sites(model))
    schemes = Counter(v._qweight.scheme for v in values if isinstance(v, QuantizedWeight))
    return Recipe(max(schemes, key=schemes.__getitem__, default=Scheme()))


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """The state as plain tensors that share no memory. A tied one keeps only its first name."""
    tensors, seen, storages = {}, set(), set()
    for key, value in model.state_dict(keep_vars=True).items():
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, QuantizedWeight):
            tensors[key] = value._qweight._to_canonical().cpu()
            continue
        storage = value.untyped_storage().data_ptr()
        tensors[key] = value.detach().to("cpu", copy=storage in storages).contiguous()
        storages.add(storage)
    return tensors
