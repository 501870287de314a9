"""What a LoRA adds to a linear layer: in place for eager calls, and as an operator for tracers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from bitlathe.dispatch import record
from bitlathe.formats.routes import SMALLEST_ABSMAX
from bitlathe.kernels.problems.low_rank import LowRankKernel, LowRankProblem
from bitlathe.kernels.requirements import F32_OR_HALF
from bitlathe.kernels.tables.low_rank import LOW_RANK
from bitlathe.ops._linear import is_followed, linear, linear_gradient
from bitlathe.ops._operands import is_plain, readable
from bitlathe.ops._qweight import QWeight
from bitlathe.ops._registry import define


def are_factors(down: Tensor, up: Tensor, columns: int, outputs: int) -> bool:
    """Whether a kernel takes these as `[rank, columns]` and `[outputs, rank]`."""
    rank = down.shape[0]
    is_served = down.dtype == up.dtype and down.dtype in F32_OR_HALF.allowed
    fits = down.shape == (rank, columns) and up.shape == (outputs, rank)
    return is_served and fits and 0 not in (rank, columns, outputs)


def add_low_rank(y: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: Any) -> Tensor:
    """`y + scale * x @ down.T @ up.T` in the type of `y`, which it may overwrite."""
    fits = y.dtype in F32_OR_HALF.allowed and x.shape[:-1] == y.shape[:-1]
    if not (fits and is_plain(y) and y.is_cpu and _is_usual(x, down, up, scale, y.shape[-1])):
        return (y + (x.to(down.dtype) @ down.T @ up.T).mul(scale)).to(y.dtype)
    if torch.is_grad_enabled():
        return _AddLowRank.apply(y, x, down, up, scale, None)  # type: ignore[no-any-return,no-untyped-call]
    _kernel(x, down, y, accumulates=True).run(x, down, up, scale, y)
    return y


def adapted_linear(
    x: Tensor, weight: QWeight, bias: Tensor | None, down: Tensor, up: Tensor, scale: Any
) -> Tensor:
    """`add_low_rank` to a linear layer. Both sum their gradients for `x` in one tensor."""
    is_frozen, outputs = bias is None or not bias.requires_grad, weight._header.shape[0]
    if not (torch.is_grad_enabled() and is_frozen and _is_usual(x, down, up, scale, outputs)):
        return add_low_rank(linear(x, weight, bias), x, down, up, scale)
    return _AddLowRank.apply(None, x, down, up, scale, (weight, bias))  # type: ignore[no-any-return,no-untyped-call]


def _is_usual(x: Tensor, down: Tensor, up: Tensor, scale: Any, outputs: int) -> bool:
    return (
        all(is_plain(tensor) and tensor.is_cpu for tensor in (x, down, up))
        and isinstance(scale, float | int)
        and abs(scale) > SMALLEST_ABSMAX  # kernels skip a scale of zero, and save no projections
        and x.dtype in F32_OR_HALF.allowed
        and x.dim() > 0
        and are_factors(down, up, x.shape[-1], outputs)
    )


def _kernel(x: Tensor, factor: Tensor, out: Tensor, *, accumulates: bool) -> LowRankKernel:
    choice, kernel = LOW_RANK.choose(LowRankProblem(x.dtype, factor.dtype, out.dtype, accumulates))
    record(choice)
    return kernel


class _AddLowRank(Function):
    """It takes either `y`, or the weight and bias of the `layer` that makes `y` from `x`.

    The backward pass is the forward one with the factors transposed and swapped.
    """

    @staticmethod
    def forward(ctx: Any, y: Any, x: Tensor, down: Tensor, up: Tensor, *details: Any) -> Any:
        ctx.scale, layer = details
        if layer is None:
            ctx.mark_dirty(y)
        else:
            y = linear(x, *layer)
        ctx.kernel, ctx.weight = _kernel(x, down, y, accumulates=True), layer and layer[0]
        ctx.save_for_backward(x, down, up, ctx.kernel.run(x, down, up, ctx.scale, y))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, down, up, projections), weight = (saved := ctx.saved_tensors), ctx.weight
        dy = dy.contiguous()
        passed_on = dy if weight is None else None
        if is_followed(dy) or torch.is_grad_enabled() or not all(map(is_plain, saved)):
            dx, *others = _followed_gradients(dy, x, down, up, ctx.scale)
            dx = dx if weight is None else dx + dy @ weight.dequantize(dy.dtype)
            return passed_on, dx, *others, None, None
        accumulates = weight is not None and ctx.needs_input_grad[1]
        dx = linear_gradient(dy, weight, x.shape) if accumulates else torch.empty_like(x)
        kernel = _kernel(dy, down, x, accumulates=accumulates)
        returning = kernel.run(dy, up.T.contiguous(), down.T.contiguous(), ctx.scale, dx)
        d_down, d_up = (
            torch.empty_like(factor) if is_needed else None
            for factor, is_needed in zip((down, up), ctx.needs_input_grad[2:4], strict=True)
        )
        if d_up is not None:
            kernel.correlate(projections, dy, d_up.T)
        if d_down is not None:
            ctx.kernel.correlate(returning, x, d_down)
        return passed_on, dx, d_down, d_up, None, None


def _followed_gradients(
    dy: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float
) -> tuple[Tensor, ...]:
    """In torch's operators, which a tracer or a second derivative can follow."""
    inputs, outputs = (each.reshape(-1, each.shape[-1]).to(down.dtype) for each in (x, dy))
    projections, returning = inputs @ down.T * scale, outputs @ up * scale
    return (returning @ down).view(x.shape), returning.T @ inputs, outputs.T @ projections


def _allocate(x: Tensor, downs: Sequence[Tensor], ups: Sequence[Tensor], scales: Tensor) -> Tensor:
    if not len(downs) == len(ups) > 0 or scales.shape != (len(ups),):
        raise ValueError("each adapter needs two factors and a scale")
    outputs = ups[0].shape[0]
    if not all(are_factors(*pair, x.shape[-1], outputs) for pair in zip(downs, ups, strict=True)):
        raise ValueError(f"an adapter's factors do not fit an input of shape {list(x.shape)}")
    return x.new_empty((*x.shape[:-1], outputs), dtype=torch.float32)


def _run(x: Tensor, downs: Sequence[Tensor], ups: Sequence[Tensor], scales: Tensor) -> Tensor:
    total, x = _allocate(x, downs, ups, scales).zero_(), readable("input", x)
    for down, up, scale in zip(downs, ups, scales.tolist(), strict=True):
        if scale != 0:
            total = add_low_rank(total, x, down, up, scale)
    return total


# The sum of several adapters' changes, in float32. One whose scale is zero is not read.
LOW_RANK_OP = define(
    "low_rank(Tensor x, Tensor[] downs, Tensor[] ups, Tensor scales) -> Tensor", _run, _allocate
)
