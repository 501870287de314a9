"""What the rules share. A rule takes a call and its arguments, and returns nodes or declines."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch

from bitlathe.formats.names import dtype_name
from bitlathe.graph.nodes import Call, Invoke, Loop, Node, views_in
from bitlathe.graph.sizes import Size, at_most
from bitlathe.graph.views import View
from bitlathe.kernels.cpu.fused.loop import WORTH_SHARING
from bitlathe.kernels.expressions import HALVES, Expression, constant, load
from bitlathe.kernels.steps import Slot, named

Rule = Callable[..., list[Node]]

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_SERVED = (torch.float32, *HALVES, torch.bool, *_INTEGERS)


class DeclinedError(Exception):
    """Why PyTorch has to run this call."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise DeclinedError(reason)


def require_served(call: Call) -> None:
    require(not call.has_effects, "it is random, or writes into an argument or over its own input")
    for view in views_in(call):
        require(view.dtype in _SERVED, f"no kernel computes in {dtype_name(view.dtype)}")


def require_usual_types(x: View, *parameters: View | None) -> None:
    """Fake tensors accept any mixture. The real operator refuses most, so it has to see them."""
    types = {each.dtype for each in parameters if each is not None}
    require(types <= {x.dtype} or types == {computed(x.dtype)}, "its operands differ in type")


def name_of(call: Call) -> str:
    """torch's own operators go by their bare name, in place or not."""
    return str(call.op._schema.name).removeprefix("aten::").removesuffix("_")


def result_of(call: Call, index: int = 0) -> View:
    result = call.out[index]
    assert result is not None
    return result


def other_results(call: Call) -> Node:
    """Leaves all results but the first to PyTorch. Usually nothing reads them, and it is pruned."""
    return replace(call, out=(None, *call.out[1:]), reason="only its first result has a kernel")


def computed(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def operand(value: Any, shape: Sequence[Size], dtype: torch.dtype) -> Any:
    """A tensor, size or number as an expression over `shape`. Anything else stays as it is."""
    require(not isinstance(value, complex), "no kernel computes with complex numbers")
    if isinstance(value, sympy.Expr):
        value = View.counting(value, (), ())
    if isinstance(value, View):
        pairs = zip(value.shape[::-1], shape[::-1], strict=False)
        fits = len(value.shape) <= len(shape) and all(ours in (1, n) for ours, n in pairs)
        require(fits, "its operands do not broadcast")  # fake tensors do not always check that
        lossy = value.dtype.is_floating_point and dtype in _INTEGERS[2:]
        require(not lossy, "floats out of a short integer's range would convert differently")
        return load(value.expanded(shape)).to(dtype)
    return constant(value, dtype) if isinstance(value, int | float) else value


def pointwise_loop(out: View, value: Expression) -> Loop:
    """With its axes in the order that `out` lies in memory."""
    loop, moving = Loop(out, value.to(out.dtype)), out.order
    if moving is None and 1 in out.strides[:-1] and out.strides[-1] != 1:  # a part of an image
        steps = [step if isinstance(step, int) else math.inf for step in out.strides]
        moving = sorted(range(len(steps)), key=lambda axis: (steps[axis], -axis))
    if moving is not None and not out.repeated_axes:
        loop = loop.reframed(lambda view: view.arranged(moving[::-1]))
    return loop.squeezed()


def positions(shape: Sequence[Size], axis: int, start: Size = 0) -> Expression:
    """Each element's place along that axis, counted from `start`."""
    return load(View.counting(start, shape, [int(n == axis) for n in range(len(shape))]))


def copied(x: View, copy: View, nodes: list[Node]) -> View:
    nodes.append(pointwise_loop(copy, load(x)))
    return copy


def dense(x: View, dtype: torch.dtype, nodes: list[Node]) -> View:
    """`x` itself if it is contiguous and of that type, or else a copy."""
    copy = View.new(dtype, x.shape)
    return x if x.dtype == dtype and lie_alike(x, copy) else copied(x, copy, nodes)


def lie_alike(a: View, b: View) -> bool:
    pairs = zip(a.shape, a.strides, b.strides, strict=True)
    return all(size == 1 or ours == theirs for size, ours, theirs in pairs)


def invoke(kernel: Any, writes: tuple[View, ...], work: Size, /, **slots: Slot) -> Node:
    """`work` is about as many elements as a loop would get through in the time."""
    block = tuple(named(kernel.arguments, **slots))
    return Invoke(writes, kernel, block, bool(at_most(work, WORTH_SHARING)))
