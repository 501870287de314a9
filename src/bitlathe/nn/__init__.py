"""Drop-in layers on quantized weights. Only the names in `__all__` are public."""

from bitlathe.nn import _attention, _functions, _operators  # noqa: F401  (handlers register)
from bitlathe.nn._conv import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from bitlathe.nn._layers import Embedding, Linear

__all__ = [
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Embedding",
    "Linear",
]
