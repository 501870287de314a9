"""Where the kernels are better served by other strides than PyTorch's.

Results get them while tracing, so that later views and pointwise operators follow suit.
"""

from typing import Any

import torch
from torch import Tensor

from bitlathe.graph.nodes import Call
from bitlathe.graph.views import View

aten = torch.ops.aten
_CONVOLUTIONS = {"bitlathe::convolution", "aten::convolution"}
# Their results lie as their input does. Of some, torch would first make that contiguous.
_LIKE_THEIR_INPUT = {"aten::group_norm", "aten::instance_norm", "aten::pad"} | {
    f"aten::{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)
}


def is_kept_whole(op: Any, args: Any) -> bool:
    """Whether this composite operator is recorded as it is: its parts would hide its sense."""
    updates_nothing = op is aten.instance_norm.default and args[3] is args[4] is None and args[5]
    wraps = op is aten.pad.default and args[2:3] == ("circular",)
    return bool(op is aten.group_norm.default or updates_nothing or wraps)


def preferred_layout(call: Call, result: Any) -> Any:
    """The result to go on with."""
    name = call.op.name()
    if name in _CONVOLUTIONS or (name in _LIKE_THEIR_INPUT and _is_channels_last(call.args[0])):
        return _channels_last(result)
    return result


def _is_channels_last(x: View) -> bool:
    return len(x.shape) > 2 and x.shape[1] != 1 and x.strides[1] == 1


def _channels_last(like: Tensor) -> Tensor:
    batch, channels, *space = like.shape
    return like.new_empty(batch, *space, channels).movedim(-1, 1)
