"""How linear, convolution and recurrent layers reach their kernels.

The usual call finds in a memo what an earlier one like it prepared, and runs that at once, with a
backward pass recorded if a gradient is wanted. Any other call is first put in order, and passes
through a registered operator, so that tracers, transforms and tensor subclasses see it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.autograd import Function

from bitlathe.ops._memo import Memo
from bitlathe.ops._operands import is_observed

# Takes the call's tensors, then its *details*: whatever else the operator wants to know of it.
Run = Callable[..., Any]


class Operator(ABC):
    def call(self, memo: Memo[Run], options: Hashable, tensors: Sequence[Any], details: Any) -> Any:
        """`options` and the tensors' layouts must hold all that `prepare` depends on."""
        key = options, is_grad_enabled()
        run = memo.recall(key, tensors)
        if run is None:
            if is_observed() or not self.is_usual(tensors, details):
                return self.unusual(tensors, details)
            run = self._prepare_for_autograd(tensors, details)
            memo.keep(key, tensors, run)
        return run(*tensors, details)

    @abstractmethod
    def is_usual(self, tensors: Sequence[Any], details: Any) -> bool:
        """Whether a kernel can read the tensors as they are."""

    @abstractmethod
    def unusual(self, tensors: Sequence[Any], details: Any) -> Any: ...

    @abstractmethod
    def prepare(self, tensors: Sequence[Tensor], details: Any, *, recorded: bool) -> Run:
        """Validate the call and choose its kernel."""

    @abstractmethod
    def forward(self, ctx: Any, run: Run, tensors: Sequence[Tensor], details: Any) -> Any:
        """Run a call that was prepared as `recorded`, and leave in `ctx` what `backward` needs."""

    @abstractmethod
    def backward(self, ctx: Any, *incoming: Tensor) -> Sequence[Tensor | None]:
        """The gradient of each tensor."""

    def _prepare_for_autograd(self, tensors: Sequence[Tensor], details: Any) -> Run:
        recorded = is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        run = self.prepare(tensors, details, recorded=recorded)
        return (lambda *arguments: _record(*arguments, run, self)) if recorded else run


class _Recorded(Function):
    """A backward pass at the least cost: models often run with gradients on."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *tensors, details, run, ctx.operator = arguments
        return ctx.operator.forward(ctx, run, tensors, details)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.operator.backward(ctx, *incoming), None, None, None


# `Function.apply` wraps this in checks that `Operator.call` has already made.
_record: Run = super(Function, _Recorded).apply
