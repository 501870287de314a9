"""Dividing a model's linear layers among the ranks of a device mesh, as its plan says."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import bitlathe.nn
from bitlathe.formats.slices import covering_columns, read_slice
from bitlathe.models.sites import adapt, find_sites
from bitlathe.nn._parallel import ShardedLinear, Split, share_of, summed
from bitlathe.nn._weight import Arrangement, QuantizedWeight, as_parameter, header_for
from bitlathe.ops._qweight import QWeight

_SUMS_GRADIENTS = "replicated_with_grad_allreduce"  # such as a norm that each head passes through

# By transformers' names. Under None a module stays whole on every rank.
STYLES = {
    "colwise": Split(by_row=False),
    "colwise_gather_output": Split(by_row=False, whole=True),
    "colwise_rep": Split(by_row=False, whole=True),
    "rowwise": Split(by_row=True),
    "rowwise_split_input": Split(by_row=True, whole=True),
    "rowwise_rep": Split(by_row=True, whole=True),
    "embedding_rowwise": None,
    "embedding_colwise": None,
    "replicate": None,
    _SUMS_GRADIENTS: None,
}


class Sharding:
    """Made before the weights are loaded, offered each one, and applied afterwards."""

    def __init__(self, model: nn.Module, mesh: Any) -> None:
        self._model, self._group = model, _group_of(mesh)
        self._device = torch.device(mesh.device_type)  # the current one of its type
        self._styles = _styles_of(model)
        self._splits: dict[str, Split] = {}
        self._weights: dict[str, tuple[Tensor, range]] = {}
        tied = {p.path for site in find_sites(model) if site.places[1:] for p in site.places}
        for path, style in self._styles.items():
            split = STYLES[style]
            # A head that is tied to a whole table would gain nothing but a second copy.
            if split is not None and not (split.whole and path in tied):
                self._require_divisible(path, split)
                self._splits[path] = split

    def divides(self, key: str) -> bool:
        path, _, name = key.rpartition(".")
        return name == "weight" and path in self._splits

    def take(self, key: str, data: Tensor, dtype: torch.dtype) -> None:
        """Read this rank's share of a quantized weight that is to be divided."""
        path = key.removesuffix(".weight")
        blank = self._model.get_parameter(key)
        rows, columns = self._share(path)
        whole = header_for(data, Arrangement.of(blank.shape))
        header, coded = read_slice(data, rows, columns)
        qweight = QWeight._from_coded(replace(header, dtype=dtype), coded).to(self._device)
        weight = as_parameter(QuantizedWeight(qweight, Arrangement.of(header.shape)))
        self._weights[path] = weight, covering_columns(whole.format, columns, whole.shape[-1])

    def apply(self) -> None:
        for path, split in self._splits.items():
            layer: Any = self._model.get_submodule(path)
            weight, columns = self._weights.get(path) or self._float_share(path)
            sharded = ShardedLinear(layer, split, self._group, weight, columns)
            adapt(sharded.train(layer.training))
            self._model.set_submodule(path, sharded)
        self._model.to(self._device)
        for path in (path for path, style in self._styles.items() if style == _SUMS_GRADIENTS):
            for parameter in self._model.get_submodule(path).parameters():
                if parameter.requires_grad:
                    parameter.register_hook(partial(summed, group=self._group))

    def _share(self, path: str) -> tuple[range, range]:
        rows, columns = self._model.get_parameter(f"{path}.weight").shape
        if self._splits[path].by_row:
            return range(rows), share_of(columns, self._group)
        return share_of(rows, self._group), range(columns)

    def _float_share(self, path: str) -> tuple[Tensor, range]:
        whole, (rows, columns) = self._model.get_parameter(f"{path}.weight"), self._share(path)
        part = whole.detach()[rows.start : rows.stop, columns.start : columns.stop]
        return nn.Parameter(part.clone(), whole.requires_grad), columns

    def _require_divisible(self, path: str, split: Split) -> None:
        layer, ranks = self._model.get_submodule(path), self._group.size()
        if type(layer) not in (nn.Linear, bitlathe.nn.Linear):
            raise ValueError(f"cannot shard {path}: it is a {type(layer).__name__}, not a Linear")
        size = self._model.get_parameter(f"{path}.weight").shape[split.by_row]
        head = getattr(self._model.get_submodule(path.rpartition(".")[0]), "head_dim", None)
        if not split.whole and head and size % head == 0 and size // head % ranks:
            raise ValueError(
                f"cannot shard {path}: {ranks} ranks cannot share its {size // head} attention "
                "heads equally"
            )
        if size < ranks:
            raise ValueError(f"cannot shard {path}: it has {size} features for {ranks} ranks")


def _group_of(mesh: Any) -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"device_mesh must be a torch DeviceMesh, not {type(mesh).__name__}")
    if mesh.ndim > 1 and "tp" not in (mesh.mesh_dim_names or ()):
        raise ValueError("device_mesh must have one dimension, or one that is named 'tp'")
    return mesh.get_group("tp" if mesh.ndim > 1 else None)


def _styles_of(model: nn.Module) -> dict[str, str]:
    """The plan with an entry for each module: in the model's own, `*` stands for a number."""
    plan = getattr(model, "tp_plan", None)
    if not plan or not isinstance(plan, Mapping):
        raise ValueError(f"{type(model).__name__} has no tensor-parallel plan (`tp_plan`)")
    modules = dict(model.named_modules())
    styles = {}
    for name in (*modules, *dict(model.named_parameters())):
        style = plan.get(name) or plan.get(re.sub(r"(?<![^.])\d+(?![^.])", "*", name))
        if style is not None and (style not in STYLES or name not in modules):
            raise ValueError(
                f"cannot shard {name} as {style!r}: only Linear layers are, by column or by row"
            )
        if style is not None:
            styles[name] = style
    if not any(STYLES[style] for style in styles.values()):
        raise ValueError(f"the `tp_plan` of {type(model).__name__} names none of its layers")
    return styles
