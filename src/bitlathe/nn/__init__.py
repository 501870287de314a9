"""Drop-in layers on quantized weights. Only the names in `__all__` are public."""

from bitlathe.nn import _functions, _operators  # noqa: F401  (they teach the weight its handlers)
from bitlathe.nn._layers import Embedding, Linear

__all__ = ["Embedding", "Linear"]
