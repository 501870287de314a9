"""The way from checked operands to an elementwise kernel."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import prod

import numpy as np
import torch
from torch import Tensor, nn

from bitlathe.dispatch import Choice, record
from bitlathe.dispatch.isa import limits
from bitlathe.formats.qtypes import CodeType, Grid
from bitlathe.kernels.elementwise import ELEMENTWISE
from bitlathe.kernels.elementwise_problem import (
    Array,
    Element,
    ElementwiseCall,
    ElementwiseProblem,
    Layout,
    Shape,
)

_Operand = tuple[Shape, Shape, torch.device, type]  # with its strides, and its tensor's class


def element_of(array: Array) -> Element:
    return array.stored.dtype if array.grid is None else array.grid.codes


def dense(role: str, tensor: object) -> Tensor:
    """`tensor`, with its values as they lie in memory."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{role} must be a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{role} must be a dense tensor, not a sparse or nested one")
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def _broadcast(shapes: Sequence[Shape]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(str(tuple(shape)) for shape in shapes)
        raise ValueError(f"shapes {listed} do not broadcast") from None


@lru_cache(maxsize=1024)
def _prepare(
    mode: str, input: Element, output: Element, _limits: object, *operands: _Operand
) -> tuple[Choice, ElementwiseCall | None, Shape, Callable[[], Tensor]]:
    """The kernel (none for an empty output), the output's shape, and how to allocate it."""
    shapes, strides, devices, classes = zip(*operands, strict=True)
    if len(set(devices)) > 1:
        raise ValueError(f"the operands are on {' and '.join(map(str, devices))}")
    place = devices[0].type
    if not set(classes) <= {Tensor, nn.Parameter}:  # it may have no memory of its own
        place += " in a tensor subclass"
    shape = _broadcast(shapes)
    count = prod(shape)
    problem = ElementwiseProblem(mode, input, output, place, 1 << count.bit_length() >> 1)
    choice, kernel = ELEMENTWISE.choose(problem)
    call = kernel([*map(Layout, shapes, strides)], shape) if count else None
    if isinstance(output, CodeType):
        stored_shape, dtype = output.stored_shape(shape), output.stored_dtype
    else:
        stored_shape, dtype = shape, output
    return choice, call, shape, partial(torch.empty, stored_shape, dtype=dtype, device=devices[0])


def apply(mode: str, inputs: Sequence[Array], output: Grid | torch.dtype) -> Array:
    """A new array with the results of `mode`. The inputs have one element type."""
    grid, element = (output, output.codes) if isinstance(output, Grid) else (None, output)
    operands = [(shape, x.stride(), x.device, type(x)) for x, shape, _ in inputs]
    choice, call, shape, allocate = _prepare(
        mode, element_of(inputs[0]), element, limits(), *operands
    )
    record(choice)
    out = Array(allocate(), shape, grid)
    if call is not None:
        call(inputs, out)
    return out
