"""The forward pass of PEFT's LoRA layers: fused on a quantized base, and switchable in plans.

PEFT's own makes three tensors of the output's size for each adapter, and reads which adapters are
active, and at what scale, from attributes that a tracer takes for constants.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from bitlathe.compat import peft as private
from bitlathe.compat.torch import has_global_forward_hooks, is_any_autocast_enabled
from bitlathe.nn._layers import Linear
from bitlathe.ops._low_rank import LOW_RANK_OP, add_low_rank, are_factors
from bitlathe.ops._operands import is_observed

IN_PLAN = "_in_plan"  # a layer's attribute: its `PlanInputs` while it runs in a plan, or else None
FACTOR_HOLDERS = ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B")


@dataclass
class PlanInputs:
    scales: Tensor  # of each adapter in the layer's `r`; zero for one that is off
    holders: dict[str, Any]  # to read in place of the layer's own `FACTOR_HOLDERS`


@cache
def take_over_layers() -> tuple[type, ...]:
    """Returns PEFT's classes whose `forward` is now ours."""
    kinds = private.replace_lora_forwards(_forward)
    for kind in kinds:
        setattr(kind, IN_PLAN, None)
    return kinds


def has_hooks(module: nn.Module) -> bool:
    """Whether calling it does more than its class's `forward`."""
    forward = module._forward_hooks or module._forward_pre_hooks
    backward = module._backward_hooks or module._backward_pre_hooks
    return bool(forward or backward) or "forward" in module.__dict__


def _forward(
    theirs: Callable[..., Tensor], layer: Any, x: Any, *args: Any, **kwargs: Any
) -> Tensor:
    inputs, is_bare = getattr(layer, IN_PLAN), not (args or kwargs)
    if inputs is not None and not torch.is_grad_enabled() and "adapter_names" not in kwargs:
        planned = _AllActive(layer, inputs)
        if is_bare and _is_one_operator(planned, x):
            return _planned(planned, x, inputs.scales)
        return theirs(planned, x, *args, **kwargs)
    if is_bare and not is_dynamo_compiling() and (names := _fusable_adapters(layer, x)):
        result: Tensor = layer.base_layer(x)
        for name in names:
            down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
            dropped = (
                x if _drops_nothing(layer, name) else layer.lora_dropout[name](x.to(down.dtype))
            )
            result = add_low_rank(result, dropped, down, up, layer.scaling[name])
        return result
    return theirs(layer, x, *args, **kwargs)


def _fusable_adapters(layer: Any, x: Any) -> list[str]:
    """The active ones, or none if anything could tell that the base's result is overwritten."""
    base = layer.base_layer
    is_ours = type(base) is Linear and type(x) is Tensor and x.is_cpu and not x.is_nested
    if not is_ours or layer.disable_adapters or layer.merged:
        return []
    if has_hooks(base) or has_global_forward_hooks() or is_observed() or is_any_autocast_enabled():
        return []
    names = [name for name in layer.active_adapters if name in layer.r]
    return names if all(_is_plain_pair(layer, name) for name in names) else []


def _is_plain_pair(layer: Any, name: str) -> bool:
    """Whether the adapter is two matrices and nothing else."""
    if name in layer.lora_variant or name not in layer.lora_A:
        return False
    return all(
        type(part) is nn.Linear and part.bias is None and not has_hooks(part)
        for part in (layer.lora_A[name], layer.lora_B[name])
    )


def _drops_nothing(layer: Any, name: str) -> bool:
    dropout = layer.lora_dropout[name]
    is_idle = type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and not dropout.training)
    return is_idle and not has_hooks(dropout)


def _is_one_operator(layer: Any, x: Tensor) -> bool:
    if not all(_is_plain_pair(layer, name) and _drops_nothing(layer, name) for name in layer.r):
        return False
    pairs = list(zip(*_factors(layer), strict=True))
    fit = all(are_factors(*pair, layer.in_features, layer.out_features) for pair in pairs)
    return fit and x.is_cpu and x.dtype != torch.float64


def _factors(layer: Any) -> list[list[Tensor]]:
    return [[parts[name].weight for name in layer.r] for parts in (layer.lora_A, layer.lora_B)]


def _planned(layer: Any, x: Tensor, scales: Tensor) -> Tensor:
    result: Tensor = layer.base_layer(x)
    change: Tensor = LOW_RANK_OP(x, *_factors(layer), scales)
    return (result + change).to(result.dtype)


class _AllActive:
    """A layer as PEFT's `forward` is to see it: all adapters on, each scaled by a tensor."""

    def __init__(self, layer: Any, inputs: PlanInputs) -> None:
        self._layer, self.disable_adapters, self.active_adapters = layer, False, list(layer.r)
        self.scaling = {name: inputs.scales[index] for index, name in enumerate(layer.r)}
        for name, holder in inputs.holders.items():
            setattr(self, name, holder)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)
