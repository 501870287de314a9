"""Deciding which scheme each weight gets, or why it stays float."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from bitlathe.formats.names import dtype_name
from bitlathe.formats.scheme import Scheme, as_scheme, weight_format
from bitlathe.formats.weights import FLOAT_DTYPES
from bitlathe.models.checkpoints.deferred import Deferred
from bitlathe.models.kinds import OTHER
from bitlathe.models.sites import Place, Site, find_sites
from bitlathe.nn._weight import QuantizedWeight

Layers = Mapping[str, Scheme | str | None]
Decisions = dict[Site, Scheme | str]  # a scheme, or the reason to stay float

# Under either of these, padding and scales eat the saving.
FEWEST_WEIGHTS = 1024
SHORTEST_SIDE = 16
BY_REQUEST = "`layers` leaves it in float"


@dataclass(frozen=True)
class Recipe:
    """What the user asked for."""

    scheme: Scheme
    layers: Mapping[str, Scheme | None] = field(default_factory=dict)

    @classmethod
    def of(cls, scheme: Scheme | str, layers: Layers | None = None) -> "Recipe":
        layers = {} if layers is None else layers
        if not isinstance(layers, Mapping) or not all(isinstance(key, str) for key in layers):
            raise TypeError(f"layers must map name patterns to a scheme or None, not {layers!r}")
        if "float" in layers.values():  # which is how the command line spells it
            raise ValueError("in layers, None leaves a layer in float")
        schemes = {
            key: None if value is None else as_scheme(value) for key, value in layers.items()
        }
        return cls(as_scheme(scheme), schemes)

    def to_json(self) -> dict[str, Any]:
        """Patterns go in a list, because their order matters and writers sort keys."""
        layers = [[key, value and asdict(value)] for key, value in self.layers.items()]
        return {"scheme": asdict(self.scheme), "layers": layers}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Recipe":
        try:
            layers = {key: value and Scheme(**value) for key, value in fields["layers"]}
            return cls.of(Scheme(**fields["scheme"]), layers)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"the quantization config is damaged: {error!r}") from error


def decide(model: nn.Module, recipe: Recipe) -> Decisions:
    sites = find_sites(model)
    _check_patterns(model, sites, recipe)
    heads = output_heads(model, sites)
    bare = not any(place.path and place.kind is not OTHER for s in sites for place in s.places)
    bare = bare or isinstance(model, nn.MultiheadAttention)
    projections = _sentence_projections(model)
    decisions: Decisions = {}
    for site in sites:
        pattern = pattern_for(site, recipe)
        if pattern is not None:
            scheme = recipe.layers[pattern]
            decisions[site] = BY_REQUEST if scheme is None else obstacle(site) or scheme
        elif reason := obstacle(site) or default_skip(site, bare=bare):
            decisions[site] = reason
        elif site.main.module in projections:
            decisions[site] = "sentence-transformers can load its Dense modules only in float"
        elif any(place.kind.lookup or place.module in heads for place in site.places):
            decisions[site] = _at_least_8_bits(recipe.scheme)
        else:
            decisions[site] = recipe.scheme
    return decisions


def obstacle(site: Site) -> str | None:
    """Why this weight cannot be quantized, whoever asks."""
    value = site.main.value()
    if nn.parameter.is_lazy(value):
        return "a lazy layer has no weights until it has run"
    if any(isinstance(place.module, ScriptModule) for place in site.places):
        return "it belongs to a TorchScript module; quantize the original model"
    ordinary = Tensor, nn.Parameter, QuantizedWeight, Deferred
    if type(value) not in ordinary or value.layout != torch.strided:
        return f"its weight is not an ordinary dense tensor ({type(value).__name__})"
    if value.dtype not in FLOAT_DTYPES:
        return f"its weight is {dtype_name(value.dtype)}"
    return None if value.numel() else "it is empty"


def default_skip(site: Site, *, bare: bool = False) -> str | None:
    """Why this weight stays float unless `layers` names it."""
    if site.main.kind is OTHER:
        return f"{type(site.main.module).__name__} is not a kind of layer that is quantized"
    if any(
        part.startswith("lora_") or part == "modules_to_save" for part in site.main.key.split(".")
    ):
        return "it belongs to an adapter"
    *_, rows, columns = site.arrangement().stored
    small = rows * columns < FEWEST_WEIGHTS or min(rows, columns) < SHORTEST_SIDE
    if small and not (bare or site.main.kind.any_size):
        return "it is too small to gain"
    return None


def _sentence_projections(model: nn.Module) -> set[nn.Module]:
    dense = (module for module in model.modules() if type(module).__name__ == "Dense")
    theirs = (each for each in dense if type(each).__module__.startswith("sentence_transformers."))
    return {layer for module in theirs for layer in module.children()}


def _names(pattern: str, place: Place) -> bool:
    """A pattern names a layer through any module that holds it. Other weights need their key."""
    return any(fnmatchcase(name, pattern) for name in (place.key, *place.holders))


def _applies(pattern: str, scheme: Scheme | None, place: Place) -> bool:
    if place.kind is OTHER and scheme is not None:
        exact = pattern.rpartition(".")[2] == place.attribute
        return exact and fnmatchcase(place.key, pattern)
    return _names(pattern, place)


def pattern_for(site: Site, recipe: Recipe) -> str | None:
    """The first pattern that names each place must agree with those of the others."""
    chosen: tuple[str, Place] | None = None
    for place in site.places:
        patterns = (key for key, scheme in recipe.layers.items() if _applies(key, scheme, place))
        if (pattern := next(patterns, None)) is None:
            continue
        if chosen is None:
            chosen = pattern, place
        elif recipe.layers[pattern] != recipe.layers[chosen[0]]:
            raise ValueError(
                f"{chosen[1].name} and {place.name} share one tied weight, "
                f"but the patterns {chosen[0]!r} and {pattern!r} disagree about it"
            )
    return None if chosen is None else chosen[0]


def _check_patterns(model: nn.Module, sites: list[Site], recipe: Recipe) -> None:
    paths = [path for path, _ in model.named_modules(remove_duplicate=False)]
    places = [place for site in sites for place in site.places]
    for pattern, scheme in recipe.layers.items():
        if any(_applies(pattern, scheme, place) for place in places):
            continue
        if not any(fnmatchcase(path, pattern) for path in paths):
            nearest = get_close_matches(pattern, paths, n=1, cutoff=0.4)
            hint = f"; the nearest name is {nearest[0]!r}" if nearest else ""
            raise ValueError(f"the pattern {pattern!r} in layers matches nothing{hint}")
        if scheme is not None:
            raise ValueError(f"the pattern {pattern!r} in layers matches no layer to quantize")


def output_heads(model: nn.Module, sites: list[Site]) -> set[nn.Module]:
    owners = [m for m in model.modules() if hasattr(type(m), "get_output_embeddings")]
    heads = {owner.get_output_embeddings() for owner in owners}  # type: ignore[operator]
    heads |= {module for path, module in model.named_modules() if path.endswith("lm_head")}
    linears = [site for site in sites if site.main.kind.name == "linear" and not obstacle(site)]
    if linears and not owners:  # the last layer is a head if it has an output for every token
        tables = [site for site in sites if site.main.kind.lookup and not obstacle(site)]
        if linears[-1].arrangement().stored[0] in [len(table.main.value()) for table in tables]:
            heads.add(linears[-1].main.module)
    return heads


def _at_least_8_bits(scheme: Scheme) -> Scheme:
    narrow = weight_format(scheme).number.bits < 8
    return Scheme("int8", matmul=scheme.matmul) if narrow else scheme
