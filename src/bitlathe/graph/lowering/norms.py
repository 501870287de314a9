"""Norms with a weight and a bias for each channel, folded into one multiply-add for each element.

The folding is redone on every call, which costs microseconds and leaves nothing to go stale.
"""

from dataclasses import replace
from typing import Any

import torch

from bitlathe.graph.lowering.images import channels_last
from bitlathe.graph.lowering.pointwise import F32, rsqrt
from bitlathe.graph.lowering.reductions import Rows
from bitlathe.graph.lowering.rule import (
    Rule,
    invoke,
    lie_alike,
    operand,
    other_results,
    pointwise_loop,
    require,
    require_usual_types,
    result_of,
)
from bitlathe.graph.nodes import Call, Node
from bitlathe.graph.sizes import product, quotient, rounded_up
from bitlathe.graph.views import View
from bitlathe.kernels.cpu.fused.moments import RUN, Moments
from bitlathe.kernels.expressions import load


def _normalized(
    out: View, x: View, mean: View, variance: View, weight: Any, bias: Any, epsilon: float
) -> list[Node]:
    """The vectors broadcast to one shape, whose elements are channels, or samples and channels."""
    shape = mean.shape
    scale, shift = View.new(F32, shape), View.new(F32, shape)
    factor = rsqrt(operand(variance, shape, F32) + epsilon)
    factor = factor if weight is None else factor * operand(weight, shape, F32)
    offset = operand(bias or 0.0, shape, F32) - operand(mean, shape, F32) * load(scale)

    def per_channel(vector: View) -> Any:
        samples = x.shape[0] if len(shape) > 1 else 1
        strides = (x.shape[1], 1, *[0] * len(x.shape[2:]))
        spread = replace(vector, shape=(samples, *x.shape[1:]), strides=strides)
        return operand(spread, out.shape, F32)

    return [
        pointwise_loop(scale, factor),
        pointwise_loop(shift, offset),
        pointwise_loop(out, load(x).to(F32) * per_channel(scale) + per_channel(shift)),
    ]


def _batch_norm(call: Call, x: View, *parameters: Any) -> list[Node]:
    *vectors, _, epsilon = parameters
    if len(vectors) == 5:
        require(not vectors.pop(), "it normalizes by the batch's own statistics")
    require(x.dtype.is_floating_point, "its kernel is for floats")
    require_usual_types(x, *vectors)
    weight, bias, mean, variance = vectors
    nodes = _normalized(result_of(call), x, mean, variance, weight, bias, epsilon)
    return [*nodes, other_results(call)]


def _group_norm(
    call: Call, x: View, groups: int, weight: Any, bias: Any, epsilon: float, *_: Any
) -> list[Node]:
    require(x.dtype.is_floating_point, "its kernel is for floats")
    require_usual_types(x, weight, bias)
    (batch, channels, *space), width = x.shape, quotient(x.shape[1], groups)
    require(width is not None, "its channels vary")
    mean, variance = (View.new(F32, (batch, groups)) for _ in range(2))
    nodes: list[Node] = []
    if lie_alike(x, View.new(x.dtype, x.shape)):
        length = product((width, *space))
        strides = (product((groups, length)), length, 1)
        rows = Rows(replace(x, shape=(batch, groups, length), strides=strides), 2)
        nodes += [rows.loop(mean, rows.mean(rows.x)), rows.loop(variance, rows.variance())]
    else:
        x, pixels = channels_last(x, nodes), product(space)
        sums = View.new(torch.float64, (batch, rounded_up(pixels, RUN) // RUN, 2, channels))
        sizes = {"batch": batch, "pixels": pixels, "channels": channels, "groups": groups}
        results = {"sums": sums, "mean": mean, "variance": variance}
        kernel = Moments(x.dtype)
        nodes.append(invoke(kernel, (*results.values(),), x.elements, x=x, **sizes, **results))
    mean, variance = (each.inserted(2, width) for each in (mean, variance))
    weight, bias = (each and each.split(0, width) for each in (weight, bias))
    return [*nodes, *_normalized(result_of(call), x, mean, variance, weight, bias, epsilon)]


def _instance_norm(call: Call, x: View, weight: Any, bias: Any, *settings: Any) -> list[Node]:
    *_, epsilon, _ = settings
    return _group_norm(call, x, x.shape[1], weight, bias, epsilon)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("native_batch_norm", "_native_batch_norm_legit_no_training"), _batch_norm),
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
}
