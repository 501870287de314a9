"""The steps of attention: storing keys and values in pages, and reading them."""

from dataclasses import replace

import torch

from bitlathe.formats.pages import PAGE, HeadLayout
from bitlathe.graph.nodes import (
    Attend,
)
from bitlathe.graph.sizes import at_most, product, rounded_up, size_of
from bitlathe.graph.views import View
from bitlathe.kernels.cpu.attention import GeneratedAttention, InCache, InScratch
from bitlathe.kernels.cpu.fused import loop
from bitlathe.kernels.problems.attention import AttentionProblem
from bitlathe.kernels.steps import WORTH_SHARING, Step
from bitlathe.kernels.tables.attention import ATTENTION


def attention_steps(node: Attend) -> list[Step]:
    (batch, heads, _, depth), key, cache = node.query.shape, node.key or node.query, node.cache
    layout = HeadLayout(node.format, depth, node.out.shape[3])
    problem = AttentionProblem(
        layout,
        node.query.dtype,
        group=size_of(heads // (cache.key_heads if cache else key.shape[1])),
        scoring=node.scoring,
        mask_dtype=node.mask.dtype if node.mask else None,
        has_sinks=node.sinks is not None,
    )
    choice, kernel = ATTENTION.choose(problem)
    assert isinstance(kernel, GeneratedAttention)
    if cache is None:
        _, key_heads, keys, _ = key.shape
        size = product((batch, key_heads, rounded_up(keys, PAGE) // PAGE, layout.bytes))
        pages: InCache | InScratch = InScratch(View.new(torch.uint8, (size,)), keys, node.spans)
        is_small = at_most(product((node.query.elements, keys)), WORTH_SHARING // 4)
    else:
        pages, is_small = InCache(cache.runs, cache.runs.shape[0], cache.shelf, cache.offset), False
    attend = kernel.attend_step(node.query, pages, node.mask, node.sinks, node.out)
    steps = [replace(attend, choices=[choice], is_small=bool(is_small))]
    if node.key is not None:
        store = kernel.store_step(node.key, node.value, pages)
        steps.insert(0, replace(store, is_small=bool(at_most(key.elements, loop.WORTH_SHARING))))
    return steps
