"""Weights that a module computes from other tensors: parametrizations, weight norm, pruning.

Quantizing keeps the value of such a weight and drops its ingredients.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm


@dataclass(frozen=True)
class Computed:
    compute: Callable[[], Tensor]
    remove: Callable[[], object]  # leaves the attribute free for a parameter
    ingredients: tuple[str, ...] = ()  # parameters of the module itself

    def value(self) -> Tensor:
        with torch.no_grad():
            return self.compute()


def computed_weights(module: Any) -> dict[str, Computed]:
    found = {}
    if parametrize.is_parametrized(module):
        for name in module.parametrizations:
            remove = partial(_remove_parametrization, module, name)
            found[name] = Computed(partial(getattr, module, name), remove)
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm):
            name, suffixes = hook.name, ["g", "v"]
            compute = partial(hook.compute_weight, module)
            remove = partial(nn.utils.remove_weight_norm, module, name)
        elif isinstance(hook, SpectralNorm):
            name, suffixes = hook.name, ["orig"]
            compute = partial(hook.compute_weight, module, do_power_iteration=False)
            remove = partial(_remove_spectral_norm, module, name)
        elif isinstance(hook, prune.BasePruningMethod):
            name, suffixes = hook._tensor_name, ["orig"]
            compute, remove = partial(hook.apply_mask, module), partial(prune.remove, module, name)
        else:
            continue
        found[name] = Computed(compute, remove, tuple(f"{name}_{end}" for end in suffixes))
    return found


def _remove_parametrization(module: Any, name: str) -> None:
    """torch's own removal edits a class that copies of the module share, and so breaks them."""
    injected = type(module)
    del module.parametrizations[name]
    if module.parametrizations:
        members = {key: value for key, value in vars(injected).items() if key != name}
        module.__class__ = type(injected.__name__, injected.__bases__, members)
    else:
        del module.parametrizations
        module.__class__ = injected.__bases__[0]


def _remove_spectral_norm(module: nn.Module, name: str) -> None:
    """torch leaves behind a hook that would ask every state dict for the ingredients."""
    nn.utils.remove_spectral_norm(module, name)
    for key, wrapped in list(module._load_state_dict_pre_hooks.items()):
        norm = getattr(getattr(wrapped, "hook", None), "fn", None)
        if isinstance(norm, SpectralNorm) and norm.name == name:
            del module._load_state_dict_pre_hooks[key]
