"""Where the kernels are better served by other strides than PyTorch's.

Results get them while tracing, so that later views and pointwise operators follow suit.
"""

from typing import Any

import torch

from bitlathe.graph.caches import POSITIONS, POSITIONS_FIRST
from bitlathe.graph.nodes import Call
from bitlathe.graph.views import View

_CHANNELS_LAST = (0, 2, 3, 1)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_IMAGES = {"bitlathe::convolution"}


def preferred_layout(call: Call, result: Any, grows_caches: bool) -> tuple[Any, View | None]:
    """The result to go on with, and the cache that it extends, if any."""
    if grows_caches and _appends_to_cache(call):
        return _laid_out(result, POSITIONS_FIRST), call.args[0][0]
    if call.op.name() in _IMAGES and result.dim() == 4:
        return _laid_out(result, _CHANNELS_LAST), None
    return result, None


def _laid_out(tensor: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    dense = tensor.new_empty([tensor.shape[axis] for axis in order])
    return dense.permute([order.index(axis) for axis in range(len(order))])


def _appends_to_cache(call: Call) -> bool:
    if call.op is not torch.ops.aten.cat.default or len(call.args) < 2 or len(call.args[0]) != 2:
        return False
    (old, new), axis = call.args
    alike = len(old.shape) == len(new.shape) == 4 and old.dtype == new.dtype
    is_argument = old.buffer.argument is not None and old.is_whole
    return (
        alike
        and axis % 4 == POSITIONS
        and is_argument
        and old.dtype in _FLOATS
        and old.elements != 0
    )
