"""The way from checked operands to an elementwise kernel."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

import numpy as np
import torch
from torch import Tensor, nn

from bitlathe.dispatch import record
from bitlathe.formats.qtypes import Grid
from bitlathe.kernels.elementwise import ELEMENTWISE
from bitlathe.kernels.elementwise_problem import Array, ElementwiseProblem


def dense(role: str, tensor: object) -> Tensor:
    """`tensor`, with its values as they lie in memory."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{role} must be a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{role} must be a dense tensor, not a sparse or nested one")
    return tensor.resolve_neg() if tensor.is_neg() else tensor


@lru_cache(maxsize=1024)
def _broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(str(tuple(shape)) for shape in shapes)
        raise ValueError(f"shapes {listed} do not broadcast") from None


def apply(mode: str, inputs: Sequence[Array], output: Grid | torch.dtype) -> Array:
    """A new array with the results of `mode`. The inputs have one element type."""
    shape, device = _broadcast(*[array.shape for array in inputs]), inputs[0].stored.device
    place = device.type
    for array in inputs:
        if array.stored.device != device:
            raise ValueError(f"the operands are on {device} and {array.stored.device}")
        if type(array.stored) not in (Tensor, nn.Parameter):  # it may have no memory of its own
            place = f"{device.type} in a tensor subclass"
    if isinstance(output, Grid):
        stored_shape, dtype = output.codes.stored_shape(shape), output.codes.stored_dtype
        out = Array(torch.empty(stored_shape, dtype=dtype, device=device), shape, output)
    else:
        out = Array(torch.empty(shape, dtype=output, device=device), shape)
    if count := prod(shape):
        size = 1 << count.bit_length() - 1
        problem = ElementwiseProblem(mode, inputs[0].element, out.element, place, size)
        choice, kernel = ELEMENTWISE.choose(problem)
        record(choice)
        kernel(inputs, out)
    return out
