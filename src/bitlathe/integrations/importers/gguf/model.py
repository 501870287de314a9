"""A GGUF file's tensors, under the keys and in the order that transformers has for them."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe.formats.weights import Coded
from bitlathe.integrations.extras import require
from bitlathe.integrations.importers.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES, coded_from
from bitlathe.integrations.importers.gguf.config import (
    ARCHITECTURES,
    ROPE_TENSORS,
    Architecture,
    architecture_of,
    config_of,
)
from bitlathe.integrations.importers.gguf.container import Container, open_container
from bitlathe.integrations.importers.weights import converted, keeping_halves, side_by_side
from bitlathe.integrations.libraries import TRANSFORMERS, LoadOptions
from bitlathe.models.checkpoints.tensor_files import Computed, Readable
from bitlathe.models.sites import Site, find_sites
from bitlathe.models.wording import first_and_more

_EXPERTS = re.compile(r".*\.(?P<layer>\d+)\.mlp\.experts\.(?P<matrices>gate_up|down)_proj")
_ENDS_OF_TURNS = ("eos", "eot", "eom")
_ROWS_AT_ONCE = 8192  # unpacking an embedding whole would take several times its size


def translate(
    path: Path, model: nn.Module | None, options: LoadOptions
) -> tuple[nn.Module, dict[str, Readable]]:
    container = open_container(path)
    for name, tensor in container.tensors.items():
        if tensor.type not in (*BLOCK_TYPES, *FLOAT_TYPES):
            raise ValueError(
                f"{path} holds {name} as {tensor.type}; bitlathe reads "
                f"{', '.join([*BLOCK_TYPES, *FLOAT_TYPES])}"
            )
    config = config_of(container)
    if model is None:
        model = _skeleton(container, config, options.in_float32().dtype)
    names = _names_by_key(container, model, config.get("num_hidden_layers") or config["n_layer"])
    used = {name for own in names.values() for name in own}
    if stray := sorted(container.tensors.keys() - used - {*ROPE_TENSORS}):
        raise ValueError(f"{path} has {first_and_more(stray)}, which the model has no place for")
    architecture = ARCHITECTURES[architecture_of(container)]
    tensors = _Tensors(container, architecture, config.get("head_dim", 0))
    return model, keeping_halves(model, dict(tensors.under_keys(model, names)))


def tokenizer_in(path: Path) -> Any:
    """With its chat template. None if the file has none."""
    container = open_container(path)
    if "tokenizer.ggml.tokens" not in container.metadata:
        return None
    return require("transformers", "hf").PreTrainedTokenizerFast.from_pretrained(
        container.path.parent, gguf_file=container.path.name
    )


def _skeleton(container: Container, config: dict[str, Any], dtype: torch.dtype | None) -> nn.Module:
    transformers = require("transformers", "hf")
    try:
        settings = transformers.AutoConfig.for_model(**config, name_or_path=str(container.path))
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(settings)]
        model = TRANSFORMERS.adapter.build_empty(model_class, settings, dtype)
    except Exception as error:  # configs have error classes of their own
        raise ValueError(f"the metadata of {container.path} describes no model: {error}") from error
    ends = (container.metadata.get(f"tokenizer.ggml.{end}_token_id") for end in _ENDS_OF_TURNS)
    if len(stops := list(dict.fromkeys(end for end in ends if isinstance(end, int)))) > 1:
        model.generation_config.eos_token_id = stops
    return model  # type: ignore[no-any-return]


def _names_by_key(container: Container, model: nn.Module, layers: int) -> dict[str, list[str]]:
    """The file's tensors for each of the model's. Experts' gate and up matrices make one."""
    gguf, architecture = require("gguf", "hf"), architecture_of(container)
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table, found = gguf.get_tensor_name_map(number, layers), {}
    for key in model.state_dict(keep_vars=True):
        if experts := _EXPERTS.fullmatch(key):
            matrices = experts["matrices"].split("_")
            names = [f"blk.{experts['layer']}.ffn_{matrix}_exps.weight" for matrix in matrices]
        else:
            names = [table.get_name(key, (".weight", ".bias"))]
        if all(name in container.tensors for name in names):
            found[key] = names
    return found


@dataclass(frozen=True)
class _Tensors:
    container: Container
    architecture: Architecture
    head_size: int

    def under_keys(
        self, model: nn.Module, names_by_key: dict[str, list[str]]
    ) -> Iterator[tuple[str, Readable]]:
        sites = {place.key: site for site in find_sites(model) for place in site.places}
        state = model.state_dict(keep_vars=True)
        for key, names in names_by_key.items():
            site, shape = sites.get(key), tuple(state[key].shape)
            self._require_shape(key, names, site.arrangement().stored if site else shape)
            types = {self.container.tensors[name].type for name in names}
            if site and len(types) == 1 and types <= BLOCK_TYPES.keys():
                yield key, converted(partial(self._coded, names))
                continue
            if types & BLOCK_TYPES.keys():
                stored_as = " and ".join(sorted(types))
                warnings.warn(f"{key} is loaded in float, from {stored_as}", stacklevel=1)
            is_half = site and types in ({"F16"}, {"BF16"})
            dtype = FLOAT_TYPES[min(types)] if is_half else torch.float32
            yield key, Computed(dtype, shape, partial(self._floats, names, site, dtype))

    def _require_shape(self, key: str, names: list[str], needed: tuple[int, ...]) -> None:
        for name in names:
            shape = self.container.tensors[name].shape
            *stack, rows, columns = (1, *shape)
            whole = (*stack, rows * len(names), columns)
            if [side for side in whole if side > 1] != [side for side in needed if side > 1]:
                raise ValueError(
                    f"cannot load {key}: size mismatch: {name} is {list(shape)}, "
                    f"and the model needs {list(needed)}"
                )

    def _coded(self, names: list[str]) -> Coded:
        parts = [
            coded_from(self.container.tensors[name].type, rows)
            for name in names
            for rows in self._rows(name).split(_ROWS_AT_ONCE, dim=-2)
        ]
        return side_by_side(parts) if parts[1:] else parts[0]

    def _floats(self, names: list[str], site: Site | None, dtype: torch.dtype) -> Tensor:
        values = torch.cat([self._values(name).to(dtype) for name in names], dim=-2)
        if site:
            return site.arrangement().to_logical(values)
        is_norm = self.architecture.norms_plus_one and names[0].endswith("norm.weight")
        return values.flatten() - 1 if is_norm else values.flatten()

    def _values(self, name: str) -> Tensor:
        kind, rows = self.container.tensors[name].type, self._rows(name)
        if kind in BLOCK_TYPES:
            return coded_from(kind, rows).values()
        return rows.clone().view(FLOAT_TYPES[kind])

    def _rows(self, name: str) -> Tensor:
        """The bytes of each row, in transformers' order. Each entry of a bias is a row."""
        tensor = self.container.tensors[name]
        rows = tensor.bytes()
        if len(tensor.shape) == 1:
            is_bias = name.endswith(".bias") and tensor.type in FLOAT_TYPES
            rows = rows.view(tensor.shape[0] if is_bias else 1, -1)
        if self.architecture.pairs_rotary and re.search(r"\.attn_[qk]\.", name):
            rows = rows.unflatten(0, (-1, self.head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
        return rows
