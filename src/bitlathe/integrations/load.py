"""`bitlathe.load`: find the files, find who can read them, and return the model."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import nn

from bitlathe.compat.collector import collecting_rarely
from bitlathe.formats.weights import FLOAT_DTYPES
from bitlathe.integrations import hub
from bitlathe.integrations.importers import translator_for
from bitlathe.integrations.importers.heap import trim_heap
from bitlathe.integrations.libraries import (
    SENTENCE_TRANSFORMERS,
    LoadOptions,
    library_for,
    wrapper_for,
)
from bitlathe.models.checkpoints import folders
from bitlathe.models.checkpoints.folders import Folder
from bitlathe.models.checkpoints.loading import load_into
from bitlathe.models.checkpoints.saving import stored_tensors, usual_recipe
from bitlathe.models.checkpoints.tensor_files import Held, Readable, stored_in
from bitlathe.models.convert import Model, settle

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


@overload
def load(
    folder: Folder,
    model: Model,
    *,
    device_mesh: "DeviceMesh | None" = None,
    trust_remote_code: bool = False,
    dtype: torch.dtype | None = None,
) -> Model: ...
@overload
def load(
    folder: Folder,
    model: None = None,
    *,
    device_mesh: "DeviceMesh | None" = None,
    trust_remote_code: bool = False,
    dtype: torch.dtype | None = None,
) -> Any: ...
@collecting_rarely()
def load(
    folder: Folder,
    model: nn.Module | None = None,
    *,
    device_mesh: "DeviceMesh | None" = None,
    trust_remote_code: bool = False,
    dtype: torch.dtype | None = None,
) -> nn.Module:
    """Read a checkpoint, from a folder or by its name on the hub. The model is in eval mode.

    That is enough for a model of transformers, diffusers, PEFT or sentence-transformers. GGUF
    files are read too, and checkpoints of GPTQ, AWQ, compressed-tensors, NF4, FP8 and SDNQ.

    Args:
        model: For any other, a model of the same architecture to load into, which is returned.
            It may be on the meta device. If the checkpoint does not fit, it is left unchanged.
        device_mesh: Divide the linear layers among its ranks, as the model's `tp_plan` says.
            Each rank keeps only its share, and all of them must then make the same calls.
        trust_remote_code: Allow Python code that the checkpoint names to run.
        dtype: The float type to compute in. By default each tensor has the type that it was
            saved with, or the one that it has in `model`.
    """
    if dtype is not None and dtype not in FLOAT_DTYPES:
        raise TypeError(f"dtype must be one of torch's float types, not {dtype!r}")
    path, options = hub.fetch(folder), LoadOptions(dtype, device_mesh, trust_remote_code)
    if translate := translator_for(path):
        model, stored = translate(path, model, options)
        load_into(model, stored, device_mesh, dtype or "model")
        settle(model, usual_recipe(model))
        trim_heap()
        return model.eval()

    config = folders.read_config(path)
    recipe = folders.recipe_in(config["quantization_config"])
    stored = stored_in(*folders.weight_files(path))
    wrapper = wrapper_for(config)
    if model is None:
        built: nn.Module = (wrapper or library_for(path, config)).adapter.load(
            path, config, options
        )
        return built.eval()
    if wrapper is SENTENCE_TRANSFORMERS and wrapper.owns(model):
        stored = _tensors_of_all_modules(path, trust_remote_code)
    load_into(model, stored, device_mesh, dtype or "model")
    settle(model, recipe)
    return model.eval()


def _tensors_of_all_modules(folder: Path, trust_remote_code: bool) -> dict[str, Readable]:
    """sentence-transformers keeps each module in a folder of its own, under names of its own."""
    saved = load(folder, trust_remote_code=trust_remote_code)
    return {key: Held.of(tensor) for key, tensor in stored_tensors(saved).items()}
