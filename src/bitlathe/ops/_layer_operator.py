"""What linear layers and convolutions share: an input, a quantized weight and a bias.

Gradients reach the input and the bias. For those, rounding the activations counts as the identity.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling

from bitlathe.compat.torch import is_any_autocast_enabled
from bitlathe.dispatch import RECORDING, Choice, record
from bitlathe.ops._operands import autocast, dense, is_plain, is_transformed, readable
from bitlathe.ops._operator import Operator, Run
from bitlathe.ops._qweight import QWeight
from bitlathe.ops._registry import DEQUANTIZE_OP, define, weight_of

Launch = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # takes x, the weight's bytes and a bias


class LayerOperator(Operator):
    """Its tensors are `x` and any bias, and its details the weight and the layer's settings.

    The registered operator takes `x`, the weight's bytes, the bias, the weight's description, and
    then the settings as `rest`: plain numbers and lists.
    """

    other_orders: ClassVar[dict[int, torch.memory_format]] = {}  # that it reads, by number of axes

    def __init__(self, name: str, rest: str = "") -> None:
        schema = f"{name}(Tensor x, Tensor weight, Tensor? bias, str description{rest}) -> Tensor"
        self.op = define(schema, self._run_op, self.allocate)
        torch.library.register_vmap(self.op, self._run_batched)
        torch.library.register_autograd(self.op, self._op_backward, setup_context=self._op_context)

    def apply(self, x: Tensor, weight: QWeight, bias: Tensor | None, settings: Any) -> Tensor:
        if is_any_autocast_enabled():
            x = autocast(x)
        tensors = (x,) if bias is None else (x, bias if bias.dtype is x.dtype else bias.to(x.dtype))
        return self.call(weight._prepared, settings, tensors, (weight, settings))  # type: ignore[no-any-return]

    def settings(self, *rest: Any) -> Any:
        return None

    def memory_format(self, x: Tensor) -> torch.memory_format:
        """The order in which its kernels take this input."""
        if x.dim() in self.other_orders and x.stride(1) == 1 and not x.is_contiguous():
            return self.other_orders[x.dim()]
        return torch.contiguous_format

    @abstractmethod
    def choose(
        self, x: Tensor, weight: QWeight, bias: Tensor | None, settings: Any
    ) -> tuple[Choice, Launch]: ...

    @abstractmethod
    def allocate(
        self, x: Tensor, buffer: Tensor, bias: Any, description: str, *rest: Any
    ) -> Tensor:
        """Check the arguments, and make an empty result."""

    @abstractmethod
    def in_float(self, x: Tensor, matrix: Tensor, bias: Tensor | None, settings: Any) -> Tensor: ...

    @abstractmethod
    def input_gradient(
        self, dy: Tensor, buffer: Tensor, description: str, shape: torch.Size, settings: Any
    ) -> Tensor: ...

    @abstractmethod
    def bias_gradient(self, dy: Tensor, description: str) -> Tensor: ...

    @abstractmethod
    def on_batch(self, x: Tensor, axis: int, *others: Any) -> tuple[Tensor, int]:
        """The registered operator for a batch of inputs along `axis`, and the result's axis."""

    def traced(self, x: Tensor, buffer: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        """The layer as one node of a graph."""
        x = autocast(dense(x))
        bias = None if bias is None else dense(bias).to(x.dtype)
        if not is_dynamo_compiling() and is_transformed():
            return _Transformable.apply(x, buffer, bias, _Call(self, rest))  # type: ignore[no-any-return,no-untyped-call]
        return self.op(x, buffer, bias, *rest)  # type: ignore[no-any-return]

    def is_usual(self, tensors: Sequence[Any], details: Any) -> bool:
        x, *bias = tensors
        return is_plain(x, self.other_orders.get(x.dim())) and all(map(is_plain, bias))

    def prepare(self, tensors: Sequence[Tensor], details: Any, *, recorded: bool) -> Run:
        (x, bias, *_), (weight, settings) = (*tensors, None), details
        choice, launch = self.choose(x, weight, bias, settings)

        def run(x: Tensor, *rest: Any) -> Tensor:
            if RECORDING.get() is not None:
                record(choice)
            return launch(x, rest[-1][0]._buffer, None if len(rest) == 1 else rest[0])

        return run

    def forward(self, ctx: Any, run: Run, tensors: Sequence[Tensor], details: Any) -> Any:
        ctx.shape, (ctx.weight, ctx.settings) = tensors[0].shape, details
        return run(*tensors, details)

    def backward(self, ctx: Any, *incoming: Tensor) -> Sequence[Tensor | None]:
        needed, weight = ctx.needs_input_grad[:-3], ctx.weight
        found = self._gradients(ctx, incoming[0], weight._buffer, weight._description, *needed)
        return found[: len(needed)]

    def _gradients(
        self, ctx: Any, dy: Tensor, buffer: Tensor, description: str, x: bool, bias: bool = False
    ) -> tuple[Tensor | None, Tensor | None]:
        dx = self.input_gradient(dy, buffer, description, ctx.shape, ctx.settings) if x else None
        return dx, self.bias_gradient(dy, description) if bias else None

    def _run_op(self, x: Tensor, buffer: Tensor, bias: Any, description: str, *rest: Any) -> Any:
        tensors = [readable("input", x, self.memory_format(x))]
        tensors += [] if bias is None else [readable("bias", bias).to(x.dtype)]
        weight, settings = weight_of(buffer, description), self.settings(*rest)
        run = weight._prepared.recall(settings, tensors)
        if run is None:
            run = self.prepare(tensors, (weight, settings), recorded=False)
            weight._prepared.keep(settings, tensors, run)
        return run(*tensors, (weight, settings))

    def _op_context(self, ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        x, buffer, _, ctx.description, *rest = inputs
        ctx.shape, ctx.settings = x.shape, self.settings(*rest)
        ctx.save_for_backward(buffer)

    def _op_backward(self, ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, _, bias, *others = ctx.needs_input_grad
        dx, dbias = self._gradients(ctx, dy, ctx.saved_tensors[0], ctx.description, x, bias)
        return dx, None, dbias, *[None] * len(others)

    def _run_batched(self, info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Tensor, int]:
        """The rule for `vmap`. A batch of inputs is only more rows; any other batch is a loop."""
        if axes[1] is None and axes[2] is None:
            return self.on_batch(arguments[0], axes[0], *arguments[1:])
        tensors = list(zip(arguments[:3], axes, strict=False))
        members = (
            [tensor if axis is None else tensor.select(axis, index) for tensor, axis in tensors]
            for index in range(info.batch_size)
        )
        return torch.stack([self.op(*member, *arguments[3:]) for member in members]), 0


@dataclass(frozen=True)
class _Call:
    """One opaque argument, since `torch.func` would take a tuple apart."""

    operator: LayerOperator
    rest: Sequence[Any]


class _Transformable(Function):
    """The registered operator with both kinds of derivative, as `torch.func` wants them."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, buffer: Tensor, bias: Tensor | None, call: _Call) -> Any:
        return call.operator.op(x, buffer, bias, *call.rest)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *tensors, call = inputs
        ctx.operator = call.operator
        ctx.operator._op_context(ctx, (*tensors, *call.rest), output)
        ctx.save_for_forward(tensors[1])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return ctx.operator._op_backward(ctx, dy)

    @staticmethod
    def jvp(ctx: Any, dx: Tensor, _: object, dbias: Tensor | None, __: object) -> Any:
        matrix = DEQUANTIZE_OP(ctx.saved_tensors[0], ctx.description, dx.dtype)
        return ctx.operator.in_float(dx, matrix, dbias, ctx.settings)
