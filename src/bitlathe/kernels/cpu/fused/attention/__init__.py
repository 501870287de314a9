"""Scaled dot-product attention with grouped heads, a chunk of keys at a time.

heads   the argument block, and the softmax that goes on from chunk to chunk
few     a few queries, where reading the cache is the limit: threads share the keys
many    many queries, where arithmetic is: one query in each lane
"""

from dataclasses import dataclass
from typing import Any

import torch

from bitlathe.formats.names import dtype_name
from bitlathe.jit.builder import Builder
from bitlathe.jit.targets import Target
from bitlathe.kernels.cpu.fused.attention import few, many
from bitlathe.kernels.cpu.fused.attention.few import FEW_QUERIES, KEYS_AT_ONCE
from bitlathe.kernels.cpu.fused.attention.heads import ARGUMENTS, TENSORS, Heads

__all__ = ["ARGUMENTS", "FEW_QUERIES", "KEYS_AT_ONCE", "TENSORS", "Attention"]


@dataclass(frozen=True)
class Attention:
    dtype: torch.dtype
    mask_dtype: torch.dtype
    depth: int  # of queries and keys
    value_depth: int
    group: int  # heads that share a key head
    few_queries: bool | None  # None where only the call will tell

    def __str__(self) -> str:
        return f"heads of {self.depth} in {dtype_name(self.dtype)}"

    def generate(self, v: Builder) -> None:
        heads = Heads(v, self.dtype, self.mask_dtype, self.depth, self.value_depth, self.group)
        if self.few_queries is not False:
            with v.when(heads.queries <= FEW_QUERIES):
                few.attend(heads)
        if self.few_queries is not True:
            with v.when(heads.queries > FEW_QUERIES):
                many.attend(heads)

    def thread_floats(self, target: Target) -> int:
        """The size of `scratch`, for each thread."""
        if self.few_queries:
            return 0
        return many.Scratch(target.vector_bits // 32, self.depth, self.value_depth).floats

    def shared_floats(self, heads: Any, keys: Any) -> Any:
        """The size of `partials`, given all heads and the keys in whole `KEYS_AT_ONCE`."""
        if self.few_queries is False:
            return 0
        return heads * FEW_QUERIES * (keys // few.CHUNK) * few.partial_floats(self.value_depth)
