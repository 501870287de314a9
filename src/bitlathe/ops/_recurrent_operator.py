"""A recurrent layer as a registered operator, for tracers, tensor subclasses and calibration.

Its operands are `Operands.tensors()`, and its descriptions `Operands.descriptions()`.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitlathe.kernels.cells import CELLS
from bitlathe.kernels.reference.recurrent import float_product, unroll
from bitlathe.ops._operands import readable
from bitlathe.ops._recurrent_gradients import gradients
from bitlathe.ops._recurrent_layer import Operands, check, layer_of, prepare
from bitlathe.ops._registry import define, weight_of


def _operands(
    tensors: list[Tensor], batch_sizes: Tensor | None, name: str, descriptions: str, reverse: bool
) -> Operands:
    cell, rest = CELLS[name], (readable("operand", tensor) for tensor in tensors)
    x, states = next(rest), [next(rest) for _ in cell.states]
    pairs = zip(descriptions.split("\n"), rest, strict=False)
    weights = [weight_of(data, description) if description else data for description, data in pairs]
    return Operands(cell, x, states, weights, list(rest), batch_sizes, reverse)


def multiplied_rows(tensors: list[Tensor], *settings: Any) -> list[tuple[Tensor, Tensor]]:
    """For the arguments of `RECURRENT_OP`: each float weight, and all the rows that it meets.

    The final state counts too, since it is the one that the next call starts from.
    """
    if not tensors[1].shape[0]:
        return []
    operands = _operands(tensors, *settings).in_float()
    check(operands)
    layer = layer_of(operands)
    seen: list[list[Tensor]] = [[] for _ in layer.matrices]

    def product(index: int, rows: Tensor) -> Tensor:
        seen[index].append(rows)
        return float_product(layer.matrices[index])(rows)

    products = [partial(product, index) for index in range(len(seen))]
    seen[1].append(unroll(operands.cell, layer, products).states[0])
    return [(m.data, torch.cat(rows)) for m, rows in zip(layer.matrices, seen, strict=True)]


def _allocate(tensors: list[Tensor], batch_sizes: object, cell: str, *_: object) -> list[Tensor]:
    x, *states = tensors[: 1 + len(CELLS[cell].states)]
    return [x.new_empty(x.shape[0], states[0].shape[1]), *(x.new_empty(s.shape) for s in states)]


def _forward(tensors: list[Tensor], *settings: Any) -> list[Tensor]:
    if not tensors[1].shape[0]:
        return _allocate(tensors, *settings)
    operands = _operands(tensors, *settings)
    y, states, _ = prepare(operands, training=False).run(operands)
    return [y, *states]


def _allocate_gradients(incoming: list[Tensor], tensors: list[Tensor], *_: object) -> list[Tensor]:
    return [tensor.new_zeros(tensor.shape) for tensor in tensors if tensor.is_floating_point()]


def _backward(incoming: list[Tensor], tensors: list[Tensor], *settings: Any) -> list[Tensor]:
    if not tensors[1].shape[0]:
        return _allocate_gradients(incoming, tensors)
    needed = [tensor.is_floating_point() for tensor in tensors]
    with torch.no_grad():
        incoming = [readable("gradient", each) for each in incoming]
        found = gradients(_operands(tensors, *settings), incoming, needed, ())
    pairs = zip(found, tensors, strict=True)
    return [each.to(tensor.dtype).contiguous() for each, tensor in pairs if each is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    tensors, batch_sizes, *ctx.settings = inputs
    ctx.save_for_backward(*tensors, batch_sizes)


def _differentiate(ctx: Any, incoming: list[Tensor]) -> tuple[Any, ...]:
    *tensors, batch_sizes = ctx.saved_tensors
    found = iter(_BACKWARD_OP(incoming, tensors, batch_sizes, *ctx.settings))
    return [next(found) if t.is_floating_point() else None for t in tensors], *[None] * 4


_SCHEMA = "Tensor[] operands, Tensor? batch_sizes, str cell, str descriptions, bool reverse"
RECURRENT_OP = define(f"recurrent({_SCHEMA}) -> Tensor[]", _forward, _allocate)
_BACKWARD_OP = define(
    f"recurrent_backward(Tensor[] incoming, {_SCHEMA}) -> Tensor[]", _backward, _allocate_gradients
)
torch.library.register_autograd(RECURRENT_OP, _differentiate, setup_context=_save)
