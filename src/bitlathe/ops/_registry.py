"""What the `torch.ops.bitlathe` operators share. They exist for tracers: eager calls skip them.

An operator takes a weight as its packed buffer and its header in JSON.
"""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from bitlathe.formats.canonical import Header
from bitlathe.ops._memo import Memo
from bitlathe.ops._operands import readable
from bitlathe.ops._qweight import QWeight

_LIBRARY = torch.library.Library("bitlathe", "FRAGMENT")
# torch asks `inspect` who registers an operator. Untold, it resolves every loaded module's path.
vars(inspect).get("modulesbyfile", {})[__file__] = __name__


def define(schema: str, run: Callable[..., object], fake: Callable[..., object]) -> Any:
    """Register an operator. `fake` checks the arguments and allocates the result."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"bitlathe::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.bitlathe, name).default


@lru_cache(maxsize=4096)
def header_of(description: str) -> Header:
    return Header.from_json(description)


@lru_cache(maxsize=4096)
def _kernels_for(description: str) -> Memo[Any]:
    return Memo(most_keys=32)


def weight_of(buffer: Tensor, description: str) -> QWeight:
    """The weight that an operator was given, with the kernels that its like have prepared."""
    weight = QWeight(header_of(description), readable("weight", buffer), description)
    weight._prepared = _kernels_for(f"{description} {buffer.device}")
    return weight


def _dequantize(buffer: Tensor, description: str, dtype: torch.dtype) -> Tensor:
    return weight_of(buffer, description)._decode(dtype)


def _allocate(buffer: Tensor, description: str, dtype: torch.dtype) -> Tensor:
    return buffer.new_empty(header_of(description).shape, dtype=dtype)


DEQUANTIZE_OP = define(
    "dequantize(Tensor weight, str description, ScalarType dtype) -> Tensor", _dequantize, _allocate
)
