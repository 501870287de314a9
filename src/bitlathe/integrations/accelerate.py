"""accelerate's offloading, which holds a model's state dict: for a quantized weight, its bytes."""

from typing import Any

from torch import Tensor

from bitlathe.compat.accelerate import convert_onloaded
from bitlathe.nn._hooks import as_weight
from bitlathe.nn._weight import QuantizedWeight


def _unpacked(value: Tensor, current: Tensor, device: Any) -> Tensor:
    return as_weight(value.to(device), current) if isinstance(current, QuantizedWeight) else value


convert_onloaded(_unpacked)
