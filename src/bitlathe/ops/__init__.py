"""Operators on quantized tensors. Only the names in `__all__` are public."""

from bitlathe.ops._elementwise import elementwise
from bitlathe.ops._embedding import embedding
from bitlathe.ops._linear import linear

__all__ = ["elementwise", "embedding", "linear"]
