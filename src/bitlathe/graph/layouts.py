"""Where the kernels are better served by other strides than PyTorch's.

Results get them while tracing, so that later views and pointwise operators follow suit.
"""

from typing import Any

import torch

from bitlathe.graph.nodes import Call

_CHANNELS_LAST = (0, 2, 3, 1)
_IMAGES = {"bitlathe::convolution"}


def preferred_layout(call: Call, result: Any) -> Any:
    """The result to go on with."""
    if call.op.name() in _IMAGES and result.dim() == 4:
        return _laid_out(result, _CHANNELS_LAST)
    return result


def _laid_out(tensor: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    dense = tensor.new_empty([tensor.shape[axis] for axis in order])
    return dense.permute([order.index(axis) for axis in range(len(order))])
