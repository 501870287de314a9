"""A stand-in for the deprecated `torch.ao.quantization.quantize_dynamic`."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from bitlathe.formats.names import dtype_name, look_up
from bitlathe.formats.scheme import Scheme
from bitlathe.models.convert import Model, carry_out, detached_if_bare, settle
from bitlathe.models.kinds import OTHER
from bitlathe.models.recipe import BY_REQUEST, Decisions, Recipe, default_skip, obstacle
from bitlathe.models.sites import Place, Site, find_sites

_SCHEMES = {
    "qint8": Scheme("int8"),
    "quint8": Scheme("uint8"),
    "quint4x2": Scheme("uint4"),
    "float16": Scheme("float16", matmul="dequantize"),
}
_DEFAULT_TYPES = (nn.Linear, nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell, nn.RNNCell)
_TABLE_TYPES = (nn.Embedding, nn.EmbeddingBag)


def quantize_dynamic(
    model: Model,
    qconfig_spec: Collection[type | str] | Mapping[Any, Any] | None = None,
    dtype: torch.dtype = torch.qint8,
    mapping: Mapping[type, type] | None = None,
    inplace: bool = False,
) -> Model:
    """Quantize the layers that torch's function of this name would, and return the model.

    Args:
        qconfig_spec: Layer types and module names; or a dict from those to a `QConfig`, a scheme,
            or None for float.
        dtype: The weights' type, unless `qconfig_spec` is a dict.
        mapping: Only layers whose type is among its keys are converted.
        inplace: Change `model` and not a copy. Either is put in eval mode.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"a model must be a torch.nn.Module, not {type(model).__name__}")
    spec = _schemes_by_key(model, _DEFAULT_TYPES if qconfig_spec is None else qconfig_spec, dtype)
    for ours, theirs in (mapping or {}).items():
        if not theirs.__module__.startswith(("torch.", "bitlathe.")):
            raise ValueError(f"mapping cannot turn {ours.__name__} into a class of your own")
    model = detached_if_bare(model) if inplace else copy.deepcopy(model)

    decisions: Decisions = {}
    for site in find_sites(model):
        # As in torch, a tie is broken if only one side is asked for.
        chosen = {place: _scheme_for(model, place, spec, mapping) for place in site.places}
        for scheme in dict.fromkeys(chosen.values()):
            part = Site(tuple(place for place in site.places if chosen[place] == scheme))
            unknown = default_skip(part) if part.main.kind is OTHER else None
            decisions[part] = (obstacle(part) or unknown or scheme) if scheme else BY_REQUEST
    carry_out(decisions)
    settle(model, Recipe(next(filter(None, spec.values()), Scheme())))
    return model.eval()


def _schemes_by_key(model: nn.Module, spec: Any, dtype: torch.dtype) -> dict[Any, Scheme | None]:
    if isinstance(spec, str) or not isinstance(spec, Collection):
        raise TypeError(f"qconfig_spec must be a set or a dict, not {spec!r}")
    names = {name for name, _ in model.named_modules(remove_duplicate=False)}
    for key in spec:
        if not isinstance(key, type) and key not in names:
            raise ValueError(f"qconfig_spec names {key!r}, which is not a module of the model")
    if not isinstance(spec, Mapping):
        return dict.fromkeys(spec, _scheme_of(dtype))
    return {key: None if value is None else _scheme_of(value) for key, value in spec.items()}


def _scheme_of(choice: Any) -> Scheme:
    if isinstance(choice, Scheme | str):
        return Recipe.of(choice).scheme
    dtype = choice.weight().dtype if hasattr(choice, "weight") else choice
    return look_up("dtype", dtype_name(dtype), _SCHEMES)


def _scheme_for(
    model: nn.Module, place: Place, spec: dict[Any, Scheme | None], mapping: Any
) -> Scheme | None:
    """A module inherits its parent's choice; its own type overrides that, and its name both."""
    layer_type = type_before_parametrizations(place.module)
    scheme = None
    for path in ("", *place.holders):
        by_type = spec.get(type_before_parametrizations(model.get_submodule(path)), scheme)
        scheme = spec.get(path, by_type)
    if mapping is not None:
        return scheme if layer_type in mapping else None
    if layer_type in spec or place.path in spec or layer_type in _DEFAULT_TYPES:
        return scheme
    # torch quantizes a table only to an unsigned type.
    return scheme if scheme and layer_type in _TABLE_TYPES and scheme.weights[0] == "u" else None
