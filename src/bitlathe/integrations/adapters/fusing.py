"""diffusers' `fuse_lora` scales each adapter before it writes, so it must be refused up front."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from bitlathe.compat import peft as private
from bitlathe.nn._hooks import quantized_parameters


@contextmanager
def _refusing(owner: Any, components: Any = None, *_: object, **__: object) -> Iterator[None]:
    """The owner is a model, or a pipeline with the names of the components to fuse."""
    is_model = isinstance(owner, nn.Module)
    models = [owner] if is_model else [getattr(owner, name, None) for name in components or ()]
    layers = (layer for each in models if isinstance(each, nn.Module) for layer in each.modules())
    bases = (layer.get_submodule("base_layer") for layer in layers if hasattr(layer, "base_layer"))
    if any(quantized_parameters(base) for base in bases):
        raise RuntimeError(
            "fuse_lora writes to the weights, and a quantized weight is read-only. Nothing has "
            "changed. Call bitlathe.merge_adapters, or bitlathe.dequantize first"
        )
    yield


private.around_fusing(_refusing)
