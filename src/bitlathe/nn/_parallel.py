"""One rank's share of a linear layer, and the collectives that join the shares."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn import functional


@dataclass(frozen=True)
class Split:
    """A layer is split *by column* of its output, or *by row* of its input."""

    by_row: bool
    whole: bool = False  # whether callers see all of the split side, or only this rank's part


def share_of(size: int, group: Any, rank: int | None = None) -> range:
    rank, count = group.rank() if rank is None else rank, group.size()
    return range(size * rank // count, size * (rank + 1) // count)


class ShardedLinear(nn.Module):
    """Not an `nn.Linear`, so that code which would take its weight for the whole one refuses."""

    def __init__(
        self, layer: nn.Linear, split: Split, group: Any, weight: Tensor, columns: range
    ) -> None:
        """`weight` has these `columns` of the layer's. Any beyond the rank's share meet zeros."""
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self._split, self._group = split, group
        self._share = share = share_of(
            self.in_features if split.by_row else self.out_features, group
        )
        self._margins = share.start - columns.start, columns.stop - share.stop
        self.weight, self.bias = weight, layer.bias
        if layer.bias is not None and not split.by_row:
            bias = layer.bias.detach()[share.start : share.stop].clone()
            self.bias = nn.Parameter(bias, layer.bias.requires_grad)

    def forward(self, input: Tensor) -> Tensor:
        split, group = self._split, self._group
        if not split.by_row:
            output = functional.linear(with_summed_gradient(input, group), self.weight, self.bias)
            return _Gather.apply(output, self.out_features, group) if split.whole else output  # type: ignore[no-untyped-call]
        needed = self.in_features if split.whole else len(self._share)
        if input.shape[-1] != needed:
            raise ValueError(f"this rank takes {needed} input features, not {input.shape[-1]}")
        if split.whole:
            input = with_summed_gradient(input, group)[..., self._share.start : self._share.stop]
        if any(self._margins):
            input = functional.pad(input, self._margins)
        total: Tensor = _Sum.apply(functional.linear(input, self.weight), group)  # type: ignore[no-untyped-call]
        return total if self.bias is None else total + self.bias.to(total.dtype)

    def extra_repr(self) -> str:
        side = "inputs" if self._split.by_row else "outputs"
        share = f"{side} {self._share.start} to {self._share.stop}"
        return f"{self.in_features}, {self.out_features}, {share}, {self.weight.dtype}"


def require_whole(model: nn.Module) -> None:
    if any(isinstance(module, ShardedLinear) for module in model.modules()):
        raise ValueError("a tensor-parallel model cannot be saved: each rank holds only its share")


def with_summed_gradient(x: Tensor, group: Any) -> Tensor:
    """For a tensor that all ranks have, and of whose effect each sees a part."""
    return _SumGradient.apply(x, group) if x.requires_grad else x  # type: ignore[no-untyped-call]


def summed(x: Tensor, group: Any) -> Tensor:
    """Halves are added in float32, so the rounding does not grow with the number of ranks."""
    wide = torch.promote_types(x.dtype, torch.float32)
    total = x.to(wide, memory_format=torch.contiguous_format, copy=True)
    dist.all_reduce(total, group=group)
    return total.to(x.dtype)


class _Sum(Function):
    @staticmethod
    def forward(context: Any, x: Tensor, group: Any) -> Tensor:
        return summed(x, group)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


class _SumGradient(Function):
    @staticmethod
    def forward(context: Any, x: Tensor, group: Any) -> Tensor:
        context.group = group
        return x

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return summed(gradients[0], context.group), None


class _Gather(Function):
    @staticmethod
    def forward(context: Any, x: Tensor, size: int, group: Any) -> Tensor:
        context.share = share_of(size, group)
        widths = [len(share_of(size, group, rank)) for rank in range(group.size())]
        padded = functional.pad(x, (0, max(widths) - x.shape[-1])).contiguous()
        parts = [torch.empty_like(padded) for _ in widths]
        dist.all_gather(parts, padded, group=group)
        return torch.cat([part[..., :width] for part, width in zip(parts, widths, strict=True)], -1)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0][..., context.share.start : context.share.stop], None, None
