"""The way from checked operands to an elementwise kernel."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from bitlathe.compat.torch import is_func_transform_active
from bitlathe.dispatch import ISA_LIMIT, Choice, record
from bitlathe.dispatch.isa import REFERENCE
from bitlathe.formats.qtypes import CodeType, Grid
from bitlathe.kernels.axes import contiguous_strides
from bitlathe.kernels.problems.elementwise import (
    Element,
    ElementwiseCall,
    ElementwiseProblem,
    Grids,
    Layout,
    Shape,
    is_packed,
)
from bitlathe.kernels.reference.elementwise import evaluate
from bitlathe.kernels.tables.elementwise import ELEMENTWISE
from bitlathe.ops._memo import Memo
from bitlathe.ops._operands import PLAIN_CLASSES, allocator, has_address, is_observed

_Operand = tuple[Element, Shape, Shape, torch.device, type]  # strides follow the shape


class Array(NamedTuple):
    """An operand or a result. Packed codes are contiguous; anything else may be strided."""

    stored: Tensor
    shape: Shape
    grid: Grid | None = None  # None for a plain tensor

    @property
    def element(self) -> Element:
        return self.stored.dtype if self.grid is None else self.grid.codes


class Prepared(NamedTuple):
    choice: Choice
    call: ElementwiseCall | None  # None for an empty output
    shape: Shape
    allocate: Callable[[], Tensor]

    def run(self, inputs: Sequence[Tensor], grids: Grids) -> Tensor:
        choice, call, _, allocate = self
        record(choice)
        out = allocate()
        if call is not None:
            call(inputs, out, grids)
        return out


PREDICATE_CALLS = Memo[Prepared]()  # by mode. Torch's own are quick, so they get a shortcut


def require_dense(role: str, tensor: object) -> Tensor:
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


def _allocator(
    output: Element, shape: Shape, device: torch.device, *, unseen: bool
) -> Callable[[], Tensor]:
    if isinstance(output, CodeType):
        shape, output = output.stored_shape(shape), output.stored_dtype
    if unseen:
        return allocator(shape, contiguous_strides(shape), output, device)
    return partial(torch.empty, shape, dtype=output, device=device)


@lru_cache(maxsize=1024)
def _prepare(
    mode: str, output: Element, traced: bool, _isa_limit: str | None, *operands: _Operand
) -> Prepared:
    (element, *_), shapes, strides, devices, classes = zip(*operands, strict=True)
    if len(set(devices)) > 1:
        raise ValueError(f"the operands are on {' and '.join(map(str, devices))}")
    place = devices[0].type
    if traced or not set(classes) <= set(PLAIN_CLASSES):  # they need torch's own operators
        place += ", traced or subclassed"
    shape = _broadcast(shapes)
    count = prod(shape)
    problem = ElementwiseProblem(mode, element, output, place, 1 << count.bit_length() >> 1)
    choice, kernel = ELEMENTWISE.choose(problem)
    steps = map(element.packed_strides, shapes) if is_packed(element) else strides
    call = kernel([*map(Layout, shapes, steps)], shape) if count else None
    allocate = _allocator(output, shape, devices[0], unseen=bool(count) and not traced)
    return Prepared(choice, call, shape, allocate)


def _prepared_for(mode: str, inputs: Sequence[Array], output: Element) -> Prepared:
    """For inputs of one element type."""
    operands = [
        (x.element, x.shape, x.stored.stride(), x.stored.device, type(x.stored)) for x in inputs
    ]
    prepared = _prepare(mode, output, is_observed(), ISA_LIMIT.get(), *operands)
    native = prepared.call is not None and prepared.choice.target != REFERENCE
    if native and not all(has_address(x.stored) for x in inputs):
        raise ValueError("an operand has no memory: its storage was freed, or it is a lazy zero")
    return prepared


def apply(mode: str, inputs: Sequence[Array], output: Grid | torch.dtype) -> Array:
    """A new array with the results of `mode`."""
    grid, element = (output, output.codes) if isinstance(output, Grid) else (None, output)
    stored, shapes, own = zip(*inputs, strict=True)
    grids = () if element == torch.bool else (*own, grid)
    if is_dynamo_compiling() or is_func_transform_active():  # neither likes an `out`
        result = evaluate(mode, shapes, stored, grids).contiguous()
        result = result.to(element) if isinstance(element, torch.dtype) else result
        return Array(result, torch.broadcast_shapes(*shapes), grid)
    prepared = _prepared_for(mode, inputs, element)
    if not grids:
        PREDICATE_CALLS.keep(mode, stored, prepared)
    return Array(prepared.run(stored, grids), prepared.shape, grid)
