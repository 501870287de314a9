"""The way from checked operands to an elementwise kernel."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import prod

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from bitlathe.dispatch import ISA_LIMIT, Choice, record
from bitlathe.formats.qtypes import CodeType, Grid
from bitlathe.kernels.problems.elementwise import (
    Array,
    Element,
    ElementwiseCall,
    ElementwiseProblem,
    Layout,
    Shape,
)
from bitlathe.kernels.reference.elementwise import run_elementwise
from bitlathe.kernels.tables.elementwise import ELEMENTWISE
from bitlathe.ops._operands import is_observed

_Operand = tuple[Element, Shape, Shape, torch.device, type]  # strides follow the shape


def element_of(array: Array) -> Element:
    return array.stored.dtype if array.grid is None else array.grid.codes


def dense(role: str, tensor: object) -> Tensor:
    """`tensor`, with its values as they lie in memory."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{role} must be a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{role} must be a dense tensor, not a sparse or nested one")
    return tensor if is_dynamo_compiling() or not tensor.is_neg() else tensor.resolve_neg()


def _broadcast(shapes: Sequence[Shape]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(str(tuple(shape)) for shape in shapes)
        raise ValueError(f"shapes {listed} do not broadcast") from None


def _allocator(output: Element, shape: Shape, device: torch.device) -> Callable[[], Tensor]:
    if isinstance(output, CodeType):
        shape, output = output.stored_shape(shape), output.stored_dtype
    return partial(torch.empty, shape, dtype=output, device=device)


@lru_cache(maxsize=1024)
def _prepare(
    mode: str, output: Element, observed: bool, _isa_limit: str | None, *operands: _Operand
) -> tuple[Choice, ElementwiseCall | None, Shape, Callable[[], Tensor]]:
    """The kernel (none for an empty output), the output's shape, and how to allocate it."""
    elements, shapes, strides, devices, classes = zip(*operands, strict=True)
    if len(set(devices)) > 1:
        raise ValueError(f"the operands are on {' and '.join(map(str, devices))}")
    place = devices[0].type
    if observed or not set(classes) <= {Tensor, nn.Parameter}:  # they need torch's own operators
        place += ", traced or subclassed"
    shape = _broadcast(shapes)
    count = prod(shape)
    problem = ElementwiseProblem(mode, elements[0], output, place, 1 << count.bit_length() >> 1)
    choice, kernel = ELEMENTWISE.choose(problem)
    call = kernel([*map(Layout, shapes, strides)], shape) if count else None
    return choice, call, shape, _allocator(output, shape, devices[0])


def apply(mode: str, inputs: Sequence[Array], output: Grid | torch.dtype) -> Array:
    """A new array with the results of `mode`. The inputs have one element type."""
    grid, element = (output, output.codes) if isinstance(output, Grid) else (None, output)
    if is_dynamo_compiling():
        shape = torch.broadcast_shapes(*[array.shape for array in inputs])
        out = Array(_allocator(element, shape, inputs[0].stored.device)(), shape, grid)
        run_elementwise(mode, inputs, out)
        return out
    operands = [
        (x.dtype if own is None else own.codes, shape, x.stride(), x.device, type(x))
        for x, shape, own in inputs
    ]
    choice, call, shape, allocate = _prepare(
        mode, element, is_observed(), ISA_LIMIT.get(), *operands
    )
    record(choice)
    out = Array(allocate(), shape, grid)
    if call is not None:
        call(inputs, out)
    return out
