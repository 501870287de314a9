"""A batch of texts that differ in length, and the tables by which a plan skips their padding."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# Whether the caller has promised to read no padded position of what a model returns.
PADDING_IS_UNREAD: ContextVar[bool] = ContextVar("padding_is_unread", default=False)

MASK = "attention_mask"  # the keyword that tells real tokens from padding
_WORTH_SKIPPING = 1 / 16  # of a batch; less does not repay the packing


class Ragged(NamedTuple):
    """The real tokens are *packed*: numbered through all samples. For the mask

        1 1 1 0
        0 1 1 0

    `spans` is `[[0, 3, 0], [3, 2, 1]]`, `samples` is `[0, 0, 0, 1, 1]`, `positions` is
    `[0, 1, 2, 1, 2]`, and `numbers` is `[0, 1, 2, -1, -1, 3, 4, -1]`.
    """

    tokens: int
    spans: Tensor  # for each sample: its first token's number, how many it has, and its position
    samples: Tensor
    positions: Tensor
    numbers: Tensor

    @classmethod
    def of(cls, mask: Tensor) -> "Ragged | None":
        """None unless enough is padding, and each sample's tokens are one run of ones."""
        values = mask.numpy()
        is_real = values == 1
        lengths, leads = is_real.sum(1), is_real.argmax(1)
        if lengths.sum() > (1 - _WORTH_SKIPPING) * values.size or not lengths.all():
            return None
        within = np.arange(values.shape[1]) - leads[:, None]
        if not np.array_equal(values, (within >= 0) & (within < lengths[:, None])):
            return None
        spans = np.stack([lengths.cumsum() - lengths, lengths, leads], 1)
        numbers = np.where(is_real, within + spans[:, :1], -1)
        tables = (np.ascontiguousarray(x, np.int64) for x in (spans, *is_real.nonzero(), numbers))
        return cls(int(lengths.sum()), *map(torch.from_numpy, tables))

    @property
    def is_padded_on_the_left(self) -> bool:
        return bool(self.spans.numpy()[:, 2].any())


def is_token_mask(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.dim() == 2 and not mask.is_floating_point()


def promise_unread_padding(owner: Any, name: str, holds: Callable[..., bool]) -> None:
    """Make that method promise so, in each call for which `holds(self, *args, **kwargs)`."""

    @wraps(getattr(type(owner), name))
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        token = PADDING_IS_UNREAD.set(holds(self, *args, **kwargs))
        try:
            return getattr(type(self), name)(self, *args, **kwargs)
        finally:
            PADDING_IS_UNREAD.reset(token)

    vars(owner).setdefault(name, MethodType(method, owner))
