"""Writing a model that is in memory as a checkpoint."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from bitlathe.formats.checksum import checksum_of
from bitlathe.formats.names import dtype_name
from bitlathe.formats.scheme import Scheme
from bitlathe.models.checkpoints import checksums, folders
from bitlathe.models.checkpoints.folders import Folder
from bitlathe.models.checkpoints.staging import staged
from bitlathe.models.checkpoints.tensor_files import sort_metadata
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
        overwrite: Replace a checkpoint that is already there. Other files are not touched.
        extras: Tokenizers and the like, whose `save_pretrained` is part of the same save.
    """
    extras = list(extras) if isinstance(extras, Iterable) else [extras]
    if not all(hasattr(extra, "save_pretrained") for extra in extras):
        raise TypeError("extras must be objects with a save_pretrained method, such as tokenizers")
    _require_savable(model)
    with staged(folder, overwrite=overwrite) as staging:
        library = library_of(model)
        try:
            (library.save if library else save_state)(model, staging)
        except SafetensorError as error:
            raise OSError(f"cannot write the weights to {folder}: {error}") from error
        for file in folders.weight_files(staging):
            sort_metadata(file)
        for extra in extras:
            extra.save_pretrained(str(staging))


def save_state(model: nn.Module, folder: Path) -> None:
    """The checkpoint of any module: its tensors, and nothing about its architecture."""
    tensors = stored_tensors(model)
    listed = checksums.as_metadata({key: checksum_of([value]) for key, value in tensors.items()})
    save_file(tensors, folder / folders.WEIGHTS, metadata={"format": "pt", **listed})
    config = {"quantization_config": folders.quantization_config(usual_recipe(model))}
    folders.write_json(folder / folders.CONFIG, config)


@contextmanager
def marked_as_quantized(library: Library, model: nn.Module) -> Iterator[None]:
    """For `save_pretrained` of a model of which only a part, or nothing, has been quantized."""
    if getattr(model, "quantization_method", None) != folders.METHOD:
        library.attach(model, usual_recipe(model))
    try:
        yield
    finally:
        if not is_quantized(model):  # or its own later saves would claim to be quantized
            library.attach(model, None)


def note_buffer_types(model: nn.Module, folder: Path) -> None:
    """Buffers that are not saved are computed again in float32, which would undo a cast."""
    saved = model.state_dict(keep_vars=True)
    types = {
        key: dtype_name(buffer.dtype)
        for key, buffer in model.named_buffers()
        if key not in saved and buffer.dtype in (torch.float16, torch.bfloat16, torch.float64)
    }
    if types:
        folders.add_to_config(folder, buffer_types=types)


def usual_recipe(model: nn.Module) -> Recipe:
    """For the config's readers: the scheme that most layers have. Each weight states its own."""
    values = (site.main.value() for site in find_sites(model))
    schemes = Counter(v._qweight.scheme for v in values if isinstance(v, QuantizedWeight))
    return Recipe(max(schemes, key=schemes.__getitem__, default=Scheme()))


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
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


def _require_savable(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        hint = "; call its own save_pretrained" if hasattr(model, "save_pretrained") else ""
        raise TypeError(f"a model must be a torch.nn.Module, not {type(model).__name__}{hint}")
    require_whole(model)
    for key, value in model.state_dict(keep_vars=True).items():
        if not isinstance(value, Tensor):
            raise ValueError(f"cannot save {key}: a checkpoint holds only tensors")
        if value.is_meta:
            raise ValueError(f"cannot save {key}: it is on the meta device, so it has no values")
