"""What both libraries need while `from_pretrained` fills a skeleton, one tensor at a time.

The libraries' loaders never meet a quantized weight. In its place the skeleton gets a *placeholder*
of flat bytes, which they measure, move and offload like any other tensor. When they are done,
`place` puts the weights in, each on the device where its placeholder ended up.
"""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe.formats.panels import Panels
from bitlathe.formats.scheme import Scheme, weight_format
from bitlathe.integrations.libraries import LoadOptions
from bitlathe.models.checkpoints.loading import Reading, fill, require_fit, restore_buffer_types
from bitlathe.models.checkpoints.tensor_files import Held, Readable
from bitlathe.models.convert import note_reasons, quantize_site, warn_if_mostly_float
from bitlathe.models.recipe import Recipe, decide, obstacle
from bitlathe.models.report import sizes
from bitlathe.models.sites import Place, Site, find_sites
from bitlathe.models.wording import first_and_more
from bitlathe.nn._hooks import quantized_parameters
from bitlathe.nn._weight import QuantizedWeight, as_parameter

# From `bitlathe.load` to the quantizer, which `from_pretrained` makes out of our reach.
OPTIONS: ContextVar[LoadOptions | None] = ContextVar("options", default=None)


@contextmanager
def loading_with(options: LoadOptions) -> Iterator[None]:
    token = OPTIONS.set(options)
    try:
        yield
    finally:
        OPTIONS.reset(token)


class _Skeleton:
    """The places whose weights may end up quantized, and the meta tensors that they began with."""

    def __init__(self, model: nn.Module, sites: Iterable[Site]) -> None:
        self._model = model
        self._places = {
            place.key: place
            for site in sites
            for place in site.places
            if place.attribute in place.module._parameters  # a computed weight has no key to load
        }
        self.blanks = {key: place.value() for key, place in self._places.items()}
        self._tied: dict[int, list[Place]] = {}
        for key, blank in self.blanks.items():
            self._tied.setdefault(id(blank), []).append(self._places[key])

    def wants(self, key: str) -> bool:
        return key in self._places

    def reserve(self, key: str, nbytes: int) -> None:
        """Put a placeholder at this key, and at those that are tied to it."""
        placeholder = nn.Parameter(torch.empty(nbytes, dtype=torch.uint8, device="meta"), False)
        replaced = self._places[key].value()
        for place in self._tied[id(self.blanks[key])]:
            if place.value() is replaced:
                _put(place, placeholder)

    def take_placeholders(self) -> dict[str, Tensor]:
        """As the library has left them. The skeleton gets its meta tensors back."""
        values = {key: place.value() for key, place in self._places.items()}
        placeholders = {key: value for key, value in values.items() if value.dtype == torch.uint8}
        for key in placeholders:
            _put(self._places[key], self.blanks[key])
        return placeholders


class Loading(_Skeleton):
    """Quantizes each tensor of a float checkpoint as the library reads it."""

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        self._decisions = decide(model, recipe)
        self._schemes = {s: c for s, c in self._decisions.items() if isinstance(c, Scheme)}
        super().__init__(model, self._schemes)
        self._sites = {place.key: site for site in self._schemes for place in site.places}
        self._weights: dict[str, QuantizedWeight] = {}
        self._expected_bytes = {
            site: _expected_bytes(site, scheme) for site, scheme in self._schemes.items()
        }

    def attribute_names(self) -> list[str]:
        return sorted({place.attribute for place in self._places.values()})

    def expected_bytes(self, key: str) -> int:
        return self._expected_bytes[self._sites[key]]

    def convert(self, key: str, value: Tensor, device_map: object) -> dict[str, Tensor]:
        """Quantize the tensor and keep it. Returns the bytes that the library is to load instead.

        Those are empty unless it will offload them, and then serve the tied keys too.
        """
        site = self._sites[key]
        for place in site.places:  # quantizing looks at the shape of what is there
            if place.value().dtype == torch.uint8:
                _put(place, self.blanks[place.key])
        weight = quantize_site(site, value, self._schemes[site])
        if not _is_offloaded(key, device_map):
            self._weights[key] = weight
            return {key: torch.empty(0, dtype=torch.uint8, device=value.device)}
        on_disk = _device_of(key, device_map) == "disk"
        stand_in = weight._converted(weight.dtype, torch.device("meta")) if on_disk else weight
        tied = [place.key for place in site.places if place.key not in self._weights]
        keys = [key, *(other for other in tied if on_disk and _is_offloaded(other, device_map))]
        self._weights.update(dict.fromkeys(keys, as_parameter(stand_in)))
        return dict.fromkeys(keys, weight._qweight._to_canonical())

    def place(self, placeholders: dict[str, Tensor]) -> None:
        for key, weight in self._weights.items():
            device = placeholders[key].device if key in placeholders else weight.device
            moved = weight if device == weight.device else weight._converted(weight.dtype, device)
            self._places[key].assign(as_parameter(moved))
        self._weights.clear()

    def finish(self) -> None:
        for site, scheme in self._schemes.items():
            main = site.main
            if main.attribute not in main.module._parameters:  # it is computed
                site.assign(quantize_site(site, main.value(), scheme))
            elif main.attribute not in quantized_parameters(main.module):
                self._decisions[site] = "it is new, so it is left to be trained"
            else:
                for place in site.places:  # the library has tied them, but adapted none
                    place.assign(place.value())
        note_reasons(self._decisions)
        warn_if_mostly_float(self._decisions)


class Reloading(_Skeleton):
    """Reads a bitlathe checkpoint, whose tensors are `stored` under the model's keys."""

    def __init__(
        self, model: nn.Module, stored: Mapping[str, Readable], mesh: object, buffer_types: object
    ) -> None:
        self._mesh, self._buffer_types = mesh, buffer_types
        self._reading = reading = Reading(model, stored, mesh)
        self.missing = sorted(reading.unfilled().keys() & model.state_dict().keys())
        self._saved_types = {key: reading.header(key).dtype for key in reading.quantized}
        self._saved_types |= {key: data.dtype for key, data in reading.plain.items()}
        for site in reading.quantized.values():
            if site.main.attribute not in site.main.module._parameters:
                # A computed weight, such as one under weight norm, is stored as its value.
                site.assign(nn.Parameter(torch.empty_like(site.main.value(), device="meta")))
        super().__init__(model, (site for site in find_sites(model) if not obstacle(site)))
        self.types: dict[str, torch.dtype] = {}  # where the library wants another than the blank's
        self._as_saved = False

    def reserve_all(self, dtype: torch.dtype) -> None:
        """The library is loading in `dtype`. If the model was saved in that, nothing is cast."""
        saved = (self._saved_types.get(key) for key, _ in self._model.named_parameters())
        options = OPTIONS.get()
        is_saved_type = next(filter(None, saved), None) == dtype
        self._as_saved = is_saved_type if options is None else options.dtype is None
        for key in self._reading.quantized:
            self.reserve(key, self._reading.stored[key].nbytes)

    def place(self, placeholders: dict[str, Tensor]) -> None:
        stored = dict(self._reading.stored)
        for key, data in placeholders.items():
            if key not in stored and not data.is_meta:  # it came from the caller's `state_dict=`
                stored[key] = Held.of(data)
        devices = {key: data.device for key, data in placeholders.items()}
        placeholders.clear()  # on a GPU they are as large as the weights
        if stored.keys() != self._reading.stored.keys():
            self._reading = Reading(self._model, stored, self._mesh)

        for key, blank in self.blanks.items():  # the library has let any shape pass for these
            if key not in devices:
                require_fit(key, Held.of(self._places[key].value()), blank)
        for key, site in self._reading.quantized.items():
            dtype = None if self._as_saved else self.types.get(key, self.blanks[key].dtype)
            weight = self._reading.read(key, dtype, devices[key])
            if weight is not None:
                site.assign(weight)
        self._reading.verify_plain()
        if self._as_saved:
            self._undo_casts()

    def finish(self) -> None:
        self._reading.finish()
        for place in self._places.values():  # the library may have tied more of them
            if isinstance(place.value(), QuantizedWeight):
                place.assign(place.value())

    def _undo_casts(self) -> None:
        state = self._model.state_dict(keep_vars=True)
        for key, data in self._reading.plain.items():
            target = state.get(key)
            if target is None or target.is_meta or target.shape != data.shape:
                continue
            are_floats = target.is_floating_point() and data.dtype.is_floating_point
            if are_floats and target.dtype != data.dtype:
                fill(target, data.mapped(), data.dtype)
        restore_buffer_types(self._model, self._buffer_types)


def _expected_bytes(site: Site, scheme: Scheme) -> int:
    """Without the little that only the weight's values can call for, such as column scales."""
    arrangement = site.arrangement()
    format = weight_format(scheme, arrangement.stored, arrangement.use)
    return Panels(format, arrangement.stored).nbytes


def _put(place: Place, value: Any) -> None:
    place.module._parameters[place.attribute] = value


def _device_of(key: str, device_map: object) -> object:
    places = device_map if isinstance(device_map, Mapping) else {}
    holders = [name for name in places if not name or f"{key}.".startswith(f"{name}.")]
    return places[max(holders, key=len)] if holders else None


def _is_offloaded(key: str, device_map: object) -> bool:
    """Beside an accelerator, what is mapped to the CPU is offloaded too."""
    device = _device_of(key, device_map)
    others = set(device_map.values()) - {"cpu", "disk"} if isinstance(device_map, Mapping) else ()
    return device == "disk" or (device == "cpu" and bool(others))


def correct_footprint(model: nn.Module) -> None:
    """The libraries multiply a weight's elements by the size of the float type it stands for.

    The method holds a module with the model's contents. Holding the model itself would keep it
    alive until the next garbage collection, and a weak reference would fail on a temporary one.
    """
    contents = nn.Module()
    vars(contents).update(
        {key: vars(model)[key] for key in ("_parameters", "_buffers", "_modules")}
    )
    vars(model)["get_memory_footprint"] = partial(_footprint, contents)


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


def require_none_missing(keys: Collection[str]) -> None:
    """The libraries fill a missing weight with random numbers, and only log it."""
    if keys:
        raise ValueError(f"the checkpoint is missing {first_and_more(sorted(keys))}")


def require_exact_fit(found: Mapping[str, Any]) -> None:
    """`from_pretrained` may put a checkpoint under another head. `bitlathe.load` does not."""
    for key, stored, needed in found["mismatched_keys"]:
        raise ValueError(f"cannot load {key}: size mismatch: {list(stored)} is not {list(needed)}")
    require_none_missing(found["missing_keys"])
    if stray := sorted(found["unexpected_keys"]):
        raise ValueError(f"the checkpoint has a stray {first_and_more(stray)}")
