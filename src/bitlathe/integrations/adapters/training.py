"""What PEFT creates to be trained is float, even where it is modelled on a quantized layer."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from bitlathe.compat import peft as private
from bitlathe.models.convert import dequantize, is_quantized
from bitlathe.models.kinds import SWAPS
from bitlathe.nn._lora import take_over_layers
from bitlathe.nn._weight import QuantizedWeight

_TORCH_CLASSES = {ours: theirs for theirs, ours in SWAPS.items()}


@contextmanager
def _as_torch_layer(adapted: Any, *_: object, **__: object) -> Iterator[None]:
    """Our classes quantize the weights that they are built with."""
    base = adapted.get_base_layer()
    kind = type(base)
    base.__class__ = _TORCH_CLASSES.get(kind, kind)
    try:
        yield
    finally:
        base.__class__ = kind


@contextmanager
def _with_float_copy(
    wrapper: Any, adapter_name: str, tied_module: object = None, **_: object
) -> Iterator[None]:
    """PEFT makes its own copy only if it finds none."""
    is_new = adapter_name not in wrapper.modules_to_save and tied_module is None
    if is_new and is_quantized(wrapper.original_module):
        wrapper.modules_to_save[adapter_name] = dequantize(copy.deepcopy(wrapper.original_module))
    yield


def _as_no_parameter(weight: Any) -> Any:
    """DoRA asks that the transpose of a parameter be trainable, which would draw a warning."""
    return weight.detach() if isinstance(weight, QuantizedWeight) else weight


private.around_new_filters(_as_torch_layer)
private.around_copies_to_train(_with_float_copy)
private.substitute_in_dora_transposes(_as_no_parameter)
take_over_layers()
