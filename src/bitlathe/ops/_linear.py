"""`x @ weight.T + bias` on a quantized weight."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from bitlathe.dispatch import Choice, record
from bitlathe.kernels.axes import contiguous_strides
from bitlathe.kernels.problems.linear import (
    MANY_ROWS,
    GradientProblem,
    LinearCall,
    LinearKernel,
    LinearProblem,
)
from bitlathe.kernels.tables.backward import LINEAR_BACKWARD, rounding_route
from bitlathe.kernels.tables.linear import LINEAR, settle_route
from bitlathe.ops._layer_operator import Launch, LayerOperator
from bitlathe.ops._operands import allocator, is_observed, is_plain, require_device, require_tensor
from bitlathe.ops._qweight import QWeight, require_qweight
from bitlathe.ops._registry import DEQUANTIZE_OP, header_of, weight_of
from bitlathe.ops._rounding import ROUNDS_GRADIENTS


def linear(x: Tensor, weight: QWeight, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` by the weight's route. The result has the type of `x`.

    A stack of matrices `[*stack, outputs, inputs]` takes `x` as `[*stack, ..., inputs]` and the
    bias as `[*stack, outputs]`. Gradients reach `x` and the bias.
    """
    if not (isinstance(x, Tensor) and type(weight) is QWeight):
        require_tensor("input", x)
        require_qweight(weight)
    if not (bias is None or isinstance(bias, Tensor)):
        require_tensor("bias", bias)
    if is_dynamo_compiling():
        return traced_linear(x, weight._buffer, bias, weight._description)
    return _LINEAR.apply(x, weight, bias, None)


class _Linear(LayerOperator):
    def unusual(self, tensors: Sequence[Any], details: Any) -> Tensor:
        (x, bias, *_), (weight, _) = (*tensors, None), details
        if not x.is_nested:
            return self.traced(x, weight._buffer, bias, weight._description)
        if x.layout != torch.jagged:
            return torch.nested.as_nested_tensor(
                [linear(part, weight, bias) for part in x.unbind()]
            )
        (ragged,) = (axis for axis, size in enumerate(x.shape) if not isinstance(size, int))
        return torch.nested.nested_tensor_from_jagged(
            linear(x.values(), weight, bias), x.offsets(), x.lengths(), jagged_dim=ragged
        )

    def choose(
        self, x: Tensor, weight: QWeight, bias: Tensor | None, settings: None
    ) -> tuple[Choice, Launch]:
        shape = _result_shape(x, weight._header.shape, weight.device, bias)
        layout, format, device = weight._layout, weight._header.format, weight.device.type
        rows = x.numel() // (layout.matrices * layout.columns)
        route = settle_route(weight.scheme.matmul, format, device)
        choice, kernel = LINEAR.choose(
            LinearProblem(format, route, x.dtype, device, min(rows, MANY_ROWS))
        )
        call = _bound(kernel, weight)
        allocate = allocator(shape, contiguous_strides(shape), x.dtype, x.device)

        def launch(x: Tensor, buffer: Tensor, bias: Tensor | None) -> Tensor:
            out = allocate()
            if rows:
                call(x, buffer, bias, out, rows)
            return out

        return choice, launch

    def allocate(self, x: Tensor, buffer: Tensor, bias: Any, description: str, *_: Any) -> Tensor:
        return x.new_empty(_result_shape(x, header_of(description).shape, buffer.device, bias))

    def in_float(self, x: Tensor, matrix: Tensor, bias: Tensor | None, settings: None) -> Tensor:
        y = x.reshape(*matrix.shape[:-2], -1, matrix.shape[-1]) @ matrix.mT
        return (y if bias is None else y + bias.unsqueeze(-2)).view(*x.shape[:-1], y.shape[-1])

    def input_gradient(
        self, dy: Tensor, buffer: Tensor, description: str, shape: torch.Size, settings: None
    ) -> Tensor:
        dy = dy.contiguous()
        if is_followed(dy):
            return self.in_float(dy, DEQUANTIZE_OP(buffer, description, dy.dtype).mT, None, None)
        return linear_gradient(dy, weight_of(buffer, description), shape)

    def bias_gradient(self, dy: Tensor, description: str) -> Tensor:
        *stack, outputs, _ = header_of(description).shape
        return dy.reshape(*stack, -1, outputs).sum(-2)

    def on_batch(self, x: Tensor, axis: int, *others: Any) -> tuple[Tensor, int]:
        place = len(header_of(others[-1]).shape) - 2
        return self.op(x.movedim(axis, place), *others), place


_LINEAR = _Linear("linear")
traced_linear = _LINEAR.traced


def is_followed(dy: Tensor) -> bool:
    """Whether a tracer or a second derivative has to follow the products with this gradient."""
    return is_observed() or not is_plain(dy) or (dy.requires_grad and torch.is_grad_enabled())


def linear_gradient(dy: Tensor, weight: QWeight, shape: torch.Size) -> Tensor:
    """`dy @ weight`, for a plain `dy`."""
    key = "backward", (rounded := ROUNDS_GRADIENTS.get())
    if (prepared := weight._prepared.recall(key, [dy])) is None:
        route = rounding_route(*weight.shape[-2:]) if rounded else None
        problem = GradientProblem(weight._header.format, dy.dtype, dy.device.type, route)
        choice, kernel = LINEAR_BACKWARD.choose(problem)
        weight._prepared.keep(key, [dy], prepared := (choice, _bound(kernel, weight)))
    (choice, call), layout, dx = prepared, weight._layout, dy.new_empty(*shape)
    record(choice)
    call(dy, weight._buffer, None, dx, dy.numel() // (layout.matrices * layout.rows))
    return dx


def _bound(kernel: LinearKernel, weight: QWeight) -> LinearCall:
    """A stack takes one call for each matrix."""
    if len(weight.shape) == 2:
        return kernel(weight._layout)
    call, count = kernel(weight._matrix(0)._layout), weight._layout.matrices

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
