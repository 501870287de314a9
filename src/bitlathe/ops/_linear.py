"""`x @ weight.T + bias` on a quantized weight.

The usual call goes straight to a kernel. Any other is first put in order, and passes through a
registered operator if a tracer, a transform or a tensor subclass has to see it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling

from bitlathe.compat.torch import is_any_autocast_enabled
from bitlathe.dispatch import ISA_LIMIT, RECORDING, Choice, record
from bitlathe.kernels.problems.linear import MANY_ROWS, LinearCall, LinearProblem
from bitlathe.kernels.tables.linear import LINEAR, settle_route
from bitlathe.ops._operands import (
    autocast,
    dense,
    is_observed,
    is_plain,
    is_transformed,
    readable,
    require_device,
    require_tensor,
)
from bitlathe.ops._qweight import QWeight, require_qweight
from bitlathe.ops._registry import DEQUANTIZE_OP, define, header_of, weight_of

_REMEMBERED_SHAPES = 32  # for each weight


def linear(x: Tensor, weight: QWeight, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` by the weight's route. The result has the type of `x`.

    A stack of matrices `[*stack, outputs, inputs]` takes `x` as `[*stack, ..., inputs]` and the
    bias as `[*stack, outputs]`. Gradients reach `x` and the bias.
    """
    if (
        not is_dynamo_compiling()
        and type(weight) is QWeight
        and is_plain(x)
        and (bias is None or (is_plain(bias) and bias.dtype is x.dtype))
        and not (is_any_autocast_enabled() or is_observed())
    ):
        if is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
            return _run_recorded(x, weight, bias)
        return _run(x, weight, bias)
    return _unusual_linear(x, weight, bias)


def traced_linear(x: Tensor, buffer: Tensor, bias: Tensor | None, description: str) -> Tensor:
    """`linear` as one node of a graph."""
    x = autocast(x)
    out: Tensor = LINEAR_OP(x, buffer, None if bias is None else bias.to(x.dtype), description)
    return out


def _unusual_linear(x: Tensor, weight: QWeight, bias: Tensor | None) -> Tensor:
    require_tensor("input", x)
    require_qweight(weight)
    if bias is not None:
        require_tensor("bias", bias)
    if is_dynamo_compiling():
        return traced_linear(x, weight._buffer, bias, weight._description)
    if x.is_nested:
        return _nested_linear(x, weight, bias)

    x = autocast(dense(x))
    bias = None if bias is None else dense(bias)
    if is_transformed():
        return _Transformable.apply(x, weight._buffer, bias, weight._description)  # type: ignore[no-any-return,no-untyped-call]
    if is_observed() or not is_plain(x) or not (bias is None or is_plain(bias)):
        return traced_linear(x, weight._buffer, bias, weight._description)
    return _run_recorded(x, weight, None if bias is None else bias.to(x.dtype))


def _nested_linear(x: Any, weight: QWeight, bias: Tensor | None) -> Tensor:
    if x.layout == torch.jagged:
        values = linear(x.values(), weight, bias)
        return torch.nested.nested_tensor_from_jagged(
            values, x.offsets(), x.lengths(), jagged_dim=x._ragged_idx
        )
    return torch.nested.as_nested_tensor([linear(part, weight, bias) for part in x.unbind()])


def _run(x: Tensor, weight: QWeight, bias: Tensor | None) -> Tensor:
    """For plain tensors of one type. All that is left to check follows from the key."""
    key = (x.shape, x.dtype, x.device, ISA_LIMIT.get(), bias is None or (bias.shape, bias.device))
    prepared = weight._prepared.get(key)
    if prepared is None:
        if len(weight._prepared) >= _REMEMBERED_SHAPES:
            weight._prepared.clear()
        prepared = weight._prepared[key] = _prepare(x, weight, bias)
    choice, call, shape, rows = prepared
    if RECORDING.get() is not None:
        record(choice)
    out = x.new_empty(*shape)  # torch parses loose sizes faster than a tuple
    if rows:
        call(x, weight._buffer, bias, out, rows)
    return out


def _prepare(
    x: Tensor, weight: QWeight, bias: Tensor | None
) -> tuple[Choice, LinearCall, tuple[int, ...], int]:
    shape = _result_shape(x, weight._header.shape, weight.device, bias)
    layout, format, device = weight._layout, weight._header.format, weight.device.type
    rows = x.numel() // (layout.matrices * layout.columns)
    route = settle_route(weight.scheme.matmul, format, device)
    choice, kernel = LINEAR.choose(
        LinearProblem(format, route, x.dtype, device, min(rows, MANY_ROWS))
    )
    if len(layout.shape) == 2:
        return choice, kernel(layout), shape, rows
    return choice, _for_each_matrix(kernel(weight._matrix(0)._layout), layout.matrices), shape, rows


def _for_each_matrix(call: LinearCall, count: int) -> LinearCall:
    def call_each(x: Tensor, buffer: Tensor, bias: Tensor | None, out: Tensor, rows: int) -> None:
        inputs, outputs = x.view(count, rows, -1), out.view(count, rows, -1)
        for index, matrix in enumerate(buffer.view(count, -1)):
            shift = None if bias is None else bias.view(count, -1)[index]
            call(inputs[index], matrix, shift, outputs[index], rows)

    return call_each


def _result_shape(
    x: Tensor, weight: tuple[int, ...], device: torch.device, bias: Tensor | None
) -> tuple[int, ...]:
    *stack, outputs, columns = weight
    require_device("input", x, device)
    if x.dim() <= len(stack) or x.shape[-1] != columns or list(x.shape[: len(stack)]) != stack:
        start = f" and it must start with {stack}" if stack else ""
        raise ValueError(
            f"the input has shape {list(x.shape)}; its last axis must be {columns}{start}"
        )
    if bias is not None:
        require_device("bias", bias, device)
        if bias.shape != weight[:-1]:
            raise ValueError(f"the bias has shape {list(bias.shape)}; it must be {[*weight[:-1]]}")
    return (*x.shape[:-1], outputs)


def _gradients(ctx: Any, dy: Tensor, buffer: Tensor, description: str) -> tuple[Tensor | None, ...]:
    """For the arguments (x, weight, bias). Rounding the activations counts as the identity."""
    *stack, outputs, columns = header_of(description).shape
    rows = dy.reshape(*stack, -1, outputs)
    dx = dbias = None
    if ctx.needs_input_grad[0]:
        dx = (rows @ DEQUANTIZE_OP(buffer, description, dy.dtype)).view(*dy.shape[:-1], columns)
    if len(ctx.needs_input_grad) > 2 and ctx.needs_input_grad[2]:
        dbias = rows.sum(-2)
    return dx, None, dbias


class _Recorded(Function):
    """`_run` with a backward pass, at the least cost: models often run with gradients on."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: QWeight, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _run(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, dy, ctx.weight._buffer, ctx.weight._description)


# `Function.apply` wraps this in checks that `linear` has already made.
_run_recorded: Callable[..., Tensor] = super(Function, _Recorded).apply


def _run_op(x: Tensor, buffer: Tensor, bias: Tensor | None, description: str) -> Tensor:
    bias = None if bias is None else readable("bias", bias).to(x.dtype)
    return _run(readable("input", x), weight_of(buffer, description), bias)


def _allocate(x: Tensor, buffer: Tensor, bias: Tensor | None, description: str) -> Tensor:
    return x.new_empty(_result_shape(x, header_of(description).shape, buffer.device, bias))


class _Transformable(Function):
    """The operator with both kinds of derivative, as `torch.func` wants them."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, buffer: Tensor, bias: Tensor | None, description: str) -> Tensor:
        return traced_linear(x, buffer, bias, description)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.save_for_forward(inputs[1])
        ctx.description = inputs[3]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, dy, ctx.saved_tensors[0], ctx.description), None

    @staticmethod
    def jvp(ctx: Any, dx: Tensor, _: object, dbias: Tensor | None, __: object) -> Tensor:
        weight = DEQUANTIZE_OP(ctx.saved_tensors[0], ctx.description, dx.dtype)
        dy: Tensor = dx.reshape(*weight.shape[:-2], -1, weight.shape[-1]) @ weight.mT
        dy = dy if dbias is None else dy + dbias.unsqueeze(-2).to(dy.dtype)
        return dy.view(*dx.shape[:-1], weight.shape[-2])


def _run_batched(info: Any, axes: tuple[int | None, ...], *arguments: Any) -> tuple[Tensor, int]:
    """The rule for `vmap`. A batch of inputs is only more rows; any other batch is a loop."""
    x, *others, description = arguments
    if axes[0] is not None and all(axis is None for axis in axes[1:]):
        place = len(header_of(description).shape) - 2
        return LINEAR_OP(x.movedim(axes[0], place), *others, description), place
    members = (
        [a if axis is None else a.select(axis, i) for a, axis in zip(arguments, axes, strict=True)]
        for i in range(info.batch_size)
    )
    return torch.stack([LINEAR_OP(*member) for member in members]), 0


LINEAR_OP = define(
    "linear(Tensor x, Tensor weight, Tensor? bias, str description) -> Tensor", _run_op, _allocate
)
torch.library.register_vmap(LINEAR_OP, _run_batched)
torch.library.register_autograd(
    LINEAR_OP, _Transformable.backward, setup_context=_Transformable.setup_context
)
