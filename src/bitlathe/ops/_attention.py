"""The operator that stands for attention over a KV cache while a model is traced.

It appends `key` and `value`, if it is given them, and attends. Its table of runs holds addresses
that nothing could check here, so it runs only as a step of a plan, on a table that a cache made.
"""

from typing import Any

from torch import Tensor

from bitlathe.ops._registry import define


def _refuse(*_: Any) -> Tensor:
    raise RuntimeError("attention over bitlathe's cache runs only inside a compiled plan")


def _allocate(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    runs: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    format: str,
    key_heads: int,
    value_depth: int,
    *_: Any,
) -> Tensor:
    batch, heads, tokens, depth = query.shape
    if heads % key_heads:
        raise ValueError(f"{heads} query heads cannot share {key_heads} key heads")
    for name, rows, columns in (("keys", key, depth), ("values", value, value_depth)):
        if rows is not None and rows.shape != (batch, key_heads, tokens, columns):
            raise ValueError(f"{name} of shape {list(rows.shape)} do not fit the queries")
    if sinks is not None and sinks.shape != (heads,):
        raise ValueError(f"{heads} heads cannot have sinks of shape {list(sinks.shape)}")
    return query.new_empty(batch, tokens, heads, value_depth).transpose(1, 2)


CACHED_ATTENTION_OP = define(
    "cached_attention(Tensor query, Tensor? key, Tensor? value, Tensor runs, Tensor? mask, "
    "Tensor? sinks, str format, int key_heads, int value_depth, int shelf, int offset, "
    "float scale, bool causal, int? window, float? softcap) -> Tensor",
    _refuse,
    _allocate,
)
