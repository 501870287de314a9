"""Operators with kernels of their own: linear layers, embeddings and attention."""

from dataclasses import replace
from typing import Any, cast

import torch

from bitlathe.formats.pages import CACHE_FORMATS
from bitlathe.formats.panels import BLOCK
from bitlathe.graph.lowering.indexing import index_of
from bitlathe.graph.lowering.rule import (
    Rule,
    copied,
    other_results,
    pointwise_loop,
    require,
    result_of,
)
from bitlathe.graph.nodes import (
    Attend,
    Cached,
    Call,
    Encoding,
    Linear,
    Lookup,
    Loop,
    Node,
    Weight,
)
from bitlathe.graph.sizes import product, quotient, rounded_up
from bitlathe.graph.views import View
from bitlathe.kernels.cpu.activations import row_stride
from bitlathe.kernels.cpu.linear import GeneratedLinear
from bitlathe.kernels.expressions import Totals, load
from bitlathe.kernels.problems.attention import Scoring
from bitlathe.kernels.problems.linear import ANY_ROWS, MANY_ROWS, LinearProblem
from bitlathe.kernels.tables.linear import LINEAR, settle_route
from bitlathe.ops._registry import header_of


def weight_of(packed: View, description: str) -> Weight:
    header = header_of(description)
    require(len(header.shape) == 2, "its weight is a stack of matrices")
    require(packed.strides == (1,), "its weight is strided")
    return Weight(packed, header)


def dense_bias(bias: View | None, dtype: torch.dtype, nodes: list[Node]) -> View | None:
    if bias is None or (bias.strides == (1,) and bias.dtype == dtype):
        return bias
    return copied(bias, View.new(dtype, bias.shape), nodes)


def _linear(call: Call, x: View, packed: View, bias: View | None, description: str) -> list[Node]:
    weight, out = weight_of(packed, description), result_of(call)
    format, (outputs, columns) = weight.header.format, weight.header.shape
    require(x.dtype.is_floating_point, "its kernel is for floats")
    route = settle_route(weight.header.scheme.matmul, format, "cpu")
    rows = product(x.shape[:-1])
    kind = min(rows, MANY_ROWS) if isinstance(rows, int) else ANY_ROWS
    choice, kernel = LINEAR.choose(LinearProblem(format, route, x.dtype, "cpu", kind))
    require(isinstance(kernel, GeneratedLinear), "no generated kernel takes its type")
    arithmetic = cast(GeneratedLinear, kernel).arithmetic

    encoded = View.new(
        torch.uint8, (*x.shape[:-1], row_stride(arithmetic, rounded_up(columns, BLOCK)))
    )
    encoding = Encoding(arithmetic, weight if format.shapes_its_inputs else None)
    nodes: list[Node] = [Loop(replace(encoded, shape=x.shape), load(x), encoding).squeezed()]
    bias = dense_bias(bias, x.dtype, nodes)
    matrix = replace(out, shape=(rows, outputs), strides=(outputs, 1))
    epilogue = load(Totals()).to(out.dtype)
    layer = Linear((matrix,), epilogue, encoded, (weight,), (bias,), x.dtype, arithmetic, choice)
    return [*nodes, layer]


def _embedding(call: Call, indices: View, packed: View, description: str) -> list[Node]:
    weight, numbers = weight_of(packed, description), View.new(torch.int64, indices.shape)
    check = pointwise_loop(numbers, index_of(indices, indices.shape, weight.header.shape[0]))
    return [check, Lookup(result_of(call), numbers, weight)]


def decoded(weight: Weight, out: View, nodes: list[Node]) -> View:
    """All rows of the weight, looked up into `out`."""
    rows = weight.header.shape[:1]
    numbers = copied(View.counting(0, rows, [1]), View.new(torch.int64, rows), nodes)
    nodes.append(Lookup(out, numbers, weight))
    return out


def _dequantize(call: Call, packed: View, description: str, _: torch.dtype) -> list[Node]:
    nodes: list[Node] = []
    decoded(weight_of(packed, description), result_of(call), nodes)
    return nodes


def _attention(call: Call, query: View, key: View, value: View, *options: Any) -> list[Node]:
    dropout, causal, mask, scale = options
    out, tensors = result_of(call), (query, key, value)
    require(query.dtype == key.dtype == value.dtype, "its operands differ in type")
    require(not dropout, "it drops weights at random")
    require(all(isinstance(x.shape[3], int) for x in tensors), "the size of its heads varies")
    require(all(x.strides[3] == 1 for x in (out, *tensors)), "its heads are strided")
    require(key.shape[:3] == value.shape[:3] and key.shape[0] == query.shape[0], "it broadcasts")
    require(isinstance(quotient(query.shape[1], key.shape[1]), int), "its groups of heads vary")
    require(key.elements != 0, "it has no keys")
    nodes: list[Node] = []
    mask = _mask_rows(mask, query, key.shape[2], nodes)
    scoring = Scoring(query.shape[3] ** -0.5 if scale is None else scale, causal)
    format = Attend.format_for(query.dtype)
    return [*nodes, Attend(out, query, key, value, mask, scoring, format), other_results(call)]


def _cached_attention(call: Call, *arguments: Any) -> list[Node]:
    *operands, runs, mask, sinks, format, key_heads, _, shelf, offset = arguments[:-4]
    nodes: list[Node] = []
    dtype = operands[0].dtype
    query, key, value, sinks = (x and _dense_rows(x, dtype, nodes) for x in (*operands, sinks))
    mask = mask and _mask_rows(mask, query, mask.shape[-1], nodes)
    scoring, cache = Scoring(*arguments[-4:]), Cached(runs, shelf, offset, key_heads)
    out, format = result_of(call), CACHE_FORMATS[format]
    return [*nodes, Attend(out, query, key, value, mask, scoring, format, cache, sinks)]


def _dense_rows(x: View, dtype: torch.dtype, nodes: list[Node]) -> View:
    is_dense = x.strides[-1] == 1 and x.dtype == dtype
    return x if is_dense else copied(x, View.new(dtype, x.shape), nodes)


def _mask_rows(mask: View | None, query: View, keys: Any, nodes: list[Node]) -> View | None:
    if mask is None:
        return None
    require(mask.dtype.is_floating_point, "its mask is not additive")
    rows = _dense_rows(mask.expanded((*mask.shape[:-1], keys)), mask.dtype, nodes)
    return rows.expanded((*query.shape[:3], keys))


RULES: dict[str, Rule] = {
    "bitlathe::linear": _linear,
    "bitlathe::embedding": _embedding,
    "bitlathe::dequantize": _dequantize,
    "bitlathe::cached_attention": _cached_attention,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
}
