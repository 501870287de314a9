"""Operators on quantized tensors. Only the names in `__all__` are public."""

from bitlathe.ops._conv2d import conv2d
from bitlathe.ops._conv_layouts import filter_from_layout, filter_to_layout, from_layout, to_layout
from bitlathe.ops._elementwise import elementwise
from bitlathe.ops._embedding import embedding
from bitlathe.ops._linear import linear

__all__ = [
    "conv2d",
    "elementwise",
    "embedding",
    "filter_from_layout",
    "filter_to_layout",
    "from_layout",
    "linear",
    "to_layout",
]
