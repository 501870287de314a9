"""The forward pass of PEFT's LoRA layers: fused on a quantized base, and switchable in plans.

PEFT's own makes three tensors of the output's size for each adapter, and reads which adapters are
active, and at what scale, from attributes that a tracer takes for constants.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from bitlathe.compat import peft as private
from bitlathe.compat.torch import (
    has_global_forward_hooks,
    has_global_forward_pre_hooks,
    is_any_autocast_enabled,
)
from bitlathe.nn._functions import AS_STORED, is_matrix
from bitlathe.nn._layers import Linear
from bitlathe.nn._weight import QuantizedWeight
from bitlathe.ops._low_rank import LOW_RANK_OP, adapted_linear, add_low_rank, are_factors
from bitlathe.ops._operands import is_observed

IN_PLAN = "_in_plan"  # a layer's attribute: its `PlanInputs` while it runs in a plan, or else None
FACTOR_HOLDERS = ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B")


@dataclass
class PlanInputs:
    scales: Tensor  # of each adapter in the layer's `r`; zero for one that is off
    holders: dict[str, Any]  # to read in place of the layer's own `FACTOR_HOLDERS`
    gains: Tensor | None = None  # of a layer with DoRAs, as `dora_gains` gives them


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
        if inputs.gains is not None:
            return _with_gains(planned, layer.base_layer(x, *args, **kwargs), x, inputs)
        if is_bare and (result := _as_one_operator(planned, x, inputs.scales)) is not None:
            return result
        return theirs(planned, x, *args, **kwargs)
    if is_bare and not is_dynamo_compiling() and (result := _fused(layer, x)) is not None:
        return result
    return theirs(layer, x, *args, **kwargs)


def _fused(layer: Any, x: Any) -> Tensor | None:
    """None unless the base is quantized, and nothing could tell that its result is overwritten."""
    base = layer._modules["base_layer"]  # an attribute of a module takes a microsecond to find
    is_ours = type(base) is Linear and type(x) is Tensor and x.is_cpu
    is_ours = is_ours and x.layout == torch.strided and not x.is_nested
    if not is_ours or layer.disable_adapters or layer.merged:
        return None
    is_hooked = has_hooks(base) or has_global_forward_hooks() or has_global_forward_pre_hooks()
    if is_hooked or is_observed() or is_any_autocast_enabled():
        return None
    pairs = {name: _plain_factors(layer, name) for name in layer.active_adapters if name in layer.r}
    weight, result = base._parameters.get("weight"), None
    if not (all(pairs.values()) and is_matrix(weight, AS_STORED)):
        return None
    x = x.contiguous()
    for name, (down, up) in pairs.items():
        scale, keeps_all = layer.scaling[name], _drops_nothing(layer, name)
        if result is None and keeps_all:
            result = adapted_linear(x, weight._qweight, base.bias, down, up, scale)
        else:
            result = base(x) if result is None else result
            kept = x if keeps_all else layer.lora_dropout[name](x.to(down.dtype))
            result = add_low_rank(result, kept, down, up, scale)
    return result


def _plain_factors(layer: Any, name: str) -> tuple[Tensor, ...]:
    return () if name in layer.lora_variant else _factors(layer, name)


def _factors(layer: Any, name: str) -> tuple[Tensor, ...]:
    """`down` and `up`, or nothing unless the adapter's product is just those two matrices."""
    downs, ups = layer.lora_A._modules, layer.lora_B._modules
    if name not in downs:
        return ()
    parts = downs[name], ups[name]
    is_plain = all(type(x) is nn.Linear and x.bias is None and not has_hooks(x) for x in parts)
    return (parts[0].weight, parts[1].weight) if is_plain else ()


def _drops_nothing(layer: Any, name: str) -> bool:
    dropout = layer.lora_dropout._modules.get(name)
    is_idle = type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and not dropout.training)
    return is_idle and not has_hooks(dropout)


def _as_one_operator(layer: Any, x: Tensor, scales: Tensor) -> Tensor | None:
    """All adapters of a linear layer. None if any is more than two matrices that a kernel takes."""
    pairs = [_plain_factors(layer, name) if _drops_nothing(layer, name) else () for name in layer.r]
    if not all(pairs) or not x.is_cpu or x.dtype == torch.float64:
        return None
    if not all(are_factors(down, up, layer.in_features, layer.out_features) for down, up in pairs):
        return None
    result: Tensor = layer.base_layer(x)
    change: Tensor = LOW_RANK_OP(
        x, [pair[0] for pair in pairs], [pair[1] for pair in pairs], scales
    )
    return (result + change).to(result.dtype)


def takes_gains(layer: Any) -> bool:
    """Whether it is a quantized linear layer, and `dora_gains` can stand for all its variants."""
    weight, magnitudes = layer.base_layer._parameters.get("weight"), layer.lora_magnitude_vector
    if not (
        isinstance(weight, QuantizedWeight) and weight.is_cpu and weight.dtype != torch.float64
    ):
        return False
    pairs = [_factors(layer, name) if _drops_nothing(layer, name) else () for name in layer.r]
    sides = layer.in_features, layer.out_features
    return all(pair and are_factors(pair[0], pair[1], *sides) for pair in pairs) and all(
        layer.use_dora.get(name) and not has_hooks(magnitudes[name]) for name in layer.lora_variant
    )


def dora_parameters(layer: Any, name: str) -> tuple[Tensor, ...]:
    return *_factors(layer, name), layer.lora_magnitude_vector[name].weight


def dora_gains(layer: Any, active: Sequence[str]) -> Tensor:
    """What these adapters multiply each output by: of the base, and then of each in `layer.r`.

    A DoRA gives the rows of its adapted weight new norms, and so scales all that precedes it.
    """
    gains = torch.ones(1 + len(layer.r), layer.out_features, dtype=torch.float32, device="cpu")
    summed = [0]
    for name in active:
        summed.append(1 + list(layer.r).index(name))
        if name in layer.lora_variant:
            down, up, magnitudes = (x.detach().float() for x in dora_parameters(layer, name))
            weight = layer.base_layer.weight._qweight.dequantize(torch.float32)
            gains[summed] *= magnitudes / weight.addmm_(up * layer.scaling[name], down).norm(dim=1)
    return gains


def _with_gains(layer: Any, result: Tensor, x: Tensor, inputs: PlanInputs) -> Tensor:
    assert inputs.gains is not None
    bias = 0 if layer.base_layer.bias is None else layer.base_layer.bias
    total = (result.float() - bias) * inputs.gains[0] + bias
    for index, name in enumerate(layer.r):
        down, up = _factors(layer, name)
        change = LOW_RANK_OP(x, [down], [up], inputs.scales[index : index + 1])
        total = total + change * inputs.gains[1 + index]
    return total.to(result.dtype)


class _AllActive:
    """A layer as PEFT's `forward` is to see it: all adapters on, each scaled by a tensor."""

    def __init__(self, layer: Any, inputs: PlanInputs) -> None:
        self._layer, self.disable_adapters, self.active_adapters = layer, False, list(layer.r)
        self.scaling = {name: inputs.scales[index] for index, name in enumerate(layer.r)}
        for name, holder in inputs.holders.items():
            setattr(self, name, holder)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)
