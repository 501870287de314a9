"""Reading a checkpoint into a model."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import Tensor, nn

from bitlathe.formats.names import dtype_name
from bitlathe.models.checkpoints import folders
from bitlathe.models.checkpoints.folders import Folder
from bitlathe.models.checkpoints.saving import usual_recipe
from bitlathe.models.checkpoints.sharding import Sharding
from bitlathe.models.checkpoints.tensor_files import Readable, stored_in
from bitlathe.models.convert import REASONS, Model, settle
from bitlathe.models.libraries import TRANSLATORS, library_for
from bitlathe.models.recipe import default_skip, obstacle
from bitlathe.models.sites import Site, find_sites
from bitlathe.models.wording import first_and_more, trying_to
from bitlathe.nn._hooks import relist_parameters
from bitlathe.nn._weight import QuantizedWeight, as_parameter, weight_from_bytes

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


@overload
def load(
    folder: Folder,
    model: Model,
    *,
    device_mesh: "DeviceMesh | None" = None,
    trust_remote_code: bool = False,
) -> Model: ...
@overload
def load(
    folder: Folder,
    model: None = None,
    *,
    device_mesh: "DeviceMesh | None" = None,
    trust_remote_code: bool = False,
) -> Any: ...
def load(
    folder: Folder,
    model: nn.Module | None = None,
    *,
    device_mesh: "DeviceMesh | None" = None,
    trust_remote_code: bool = False,
) -> nn.Module:
    """Read a checkpoint. The folder is enough for a transformers or diffusers model.

    SDNQ's checkpoints are read too.

    Args:
        model: For any other, a model of the same architecture to load into, which is returned.
            It may be on the meta device. If the checkpoint does not fit, it is left unchanged.
        device_mesh: Divide the linear layers among its ranks, as the model's `tp_plan` says.
            Each rank reads only its share, and all of them must then make the same calls.
        trust_remote_code: Allow Python code that the checkpoint names to run.
    """
    path = Path(folder)
    for translate in TRANSLATORS:
        if translation := translate(path, model, trust_remote_code):
            model, stored = translation
            _load_into(model, stored, device_mesh)
            settle(model, usual_recipe(model))
            return model
    config = folders.read_config(path)
    recipe = folders.recipe_in(config["quantization_config"])
    stored = stored_in(*folders.weight_files(path))
    if model is not None:
        _load_into(model, stored, device_mesh)
        settle(model, recipe)
        return model
    return library_for(path, config).load(path, config, trust_remote_code, device_mesh)


def read_site(site: Site, data: Tensor, dtype: torch.dtype | None = None) -> QuantizedWeight:
    """The stored weight of `site`, standing for `dtype` or else the type of the weight there."""
    with trying_to("load", site.main.key):
        weight = weight_from_bytes(data, site.arrangement())
    current = site.main.value()
    device = weight.device if current.is_meta else current.device
    return as_parameter(weight._converted(dtype or current.dtype, device))


def note_stored_floats(model: nn.Module) -> None:
    for site in find_sites(model):
        place = site.main
        if not isinstance(place.value(), QuantizedWeight):
            reason = obstacle(site) or default_skip(site) or "the checkpoint has it in float"
            vars(place.module).setdefault(REASONS, {})[place.attribute] = reason


def _load_into(model: nn.Module, stored: Mapping[str, Readable], mesh: object) -> None:
    """Read and check everything, and only then change the model."""
    sharding = None if mesh is None else Sharding(model, mesh)
    sites = _sites_by_key(model, set(stored))
    state = model.state_dict(keep_vars=True)
    quantized: dict[str, QuantizedWeight] = {}
    plain: dict[str, Readable] = {}
    for key, data in stored.items():
        if key not in sites or data.dtype != torch.uint8 or obstacle(sites[key]):
            _require_fit(key, data, state.get(key))
            plain[key] = data
        elif not (sharding and sharding.take(key, data.mapped())):
            quantized[key] = read_site(sites[key], data.mapped())
    _require_complete(model, state, [sites[key] for key in stored if key not in plain], plain)

    for key, weight in quantized.items():
        sites[key].assign(weight)
    for module in model.modules():
        relist_parameters(module)
    for key, data in plain.items():
        _assign(state[key], data.mapped(), sites.get(key))
    if sharding:
        sharding.apply()
    note_stored_floats(model)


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


def _require_fit(key: str, data: Readable, target: object) -> None:
    if not isinstance(target, Tensor):
        raise ValueError(f"the checkpoint has {key}, which the model has no place for")
    if nn.parameter.is_lazy(target):
        raise ValueError(f"cannot load {key}: run the model once, so that its lazy layers exist")
    if data.shape != target.shape or data.dtype.is_floating_point != target.is_floating_point():
        raise ValueError(
            f"cannot load {key}: size mismatch: the checkpoint has {dtype_name(data.dtype)} "
            f"{list(data.shape)} and the model {dtype_name(target.dtype)} {list(target.shape)}"
        )


def _require_complete(
    model: nn.Module, state: dict[str, Any], quantized: list[Site], plain: dict[str, Readable]
) -> None:
    filled = {id(state[key]) for key in plain}
    spared = set(getattr(model, "_keys_to_ignore_on_save", None) or ())
    for place in (place for site in quantized for place in site.places):
        spared.update(place.state_keys(state))
    missing = [key for key, value in state.items() if id(value) not in filled and key not in spared]
    if missing:
        raise ValueError(
            f"the checkpoint is missing {first_and_more(missing)}, which the model needs"
        )
    for key, buffer in model.named_buffers():
        if buffer.is_meta and id(buffer) not in filled and key not in spared:
            raise ValueError(
                f"the buffer {key} is on the meta device and checkpoints do not hold it; "
                "build the model with real buffers"
            )


def _assign(target: Tensor, data: Tensor, site: Site | None) -> None:
    """Fill `target` itself, so that whatever shares it follows. The data may be a mapped file."""
    if isinstance(target, QuantizedWeight) and site is not None:
        site.assign(nn.Parameter(data.to(target, copy=True)))
    elif target.is_meta:
        values = data.to(target.dtype, copy=True)
        is_parameter = isinstance(target, nn.Parameter)
        swap = nn.Parameter(values, target.requires_grad) if is_parameter else values
        torch.utils.swap_tensors(target, swap)
    else:
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            target.copy_(data)
