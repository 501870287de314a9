"""Layers and directions around `ops.recurrent`, on torch's flat list of parameters.

A subclass of torch's modules keeps its own code, and arrives here when it hands a quantized weight
to `torch.lstm` or one of its like.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from bitlathe.compat.torch import is_any_autocast_enabled
from bitlathe.kernels.cells import CELLS
from bitlathe.nn._functions import AS_STORED, is_matrix
from bitlathe.nn._weight import FUNCTIONS
from bitlathe.ops._operands import autocast
from bitlathe.ops._recurrent import recurrent
from bitlathe.ops._recurrent_layer import Operands
from bitlathe.ops._recurrent_operator import RECURRENT_OP

Results = tuple[Tensor, ...]  # the output, then the final states


def run_layer(
    cell: str,
    x: Tensor,
    states: Sequence[Tensor],
    parameters: Sequence[Tensor],
    batch_sizes: Tensor | None = None,
    reverse: bool = False,
    spare_input: bool = False,
) -> Sequence[Tensor]:
    """One direction of one layer, on `x` as `[tokens, inputs]`."""
    x, states = x.contiguous(), [state.contiguous() for state in states]
    has_bias = len(parameters) > 3
    biases = [bias.contiguous() for bias in parameters[2:4]] if has_bias else []
    matrices: list[Any] = [*parameters[:2], *parameters[2 + 2 * has_bias :]]
    if is_dynamo_compiling():
        data = [w._packed if is_matrix(w, AS_STORED) else w for w in matrices]
        descriptions = [
            w._qweight._description if is_matrix(w, AS_STORED) else "" for w in matrices
        ]
        tensors = [autocast(x), *map(autocast, states), *data, *biases]
        return RECURRENT_OP(tensors, batch_sizes, cell, "\n".join(descriptions), reverse)  # type: ignore[no-any-return]
    weights = [w._qweight if is_matrix(w, AS_STORED) else w.contiguous() for w in matrices]
    if is_any_autocast_enabled():
        x, states = autocast(x), [autocast(state) for state in states]
    elif not x.dtype == states[0].dtype == states[-1].dtype == weights[0].dtype:
        raise ValueError(
            f"the input ({x.dtype}) and the state ({states[-1].dtype}) must have the dtype of the "
            f"weights ({weights[0].dtype})"
        )
    operands = Operands(CELLS[cell], x, states, weights, biases, batch_sizes, reverse, spare_input)
    return recurrent(operands)


def run_stack(
    cell: str,
    input: Tensor,
    batch_sizes: Tensor | None,
    states: Sequence[Tensor],
    parameters: Sequence[Tensor],
    *,
    layers: int,
    dropout: float,
    bidirectional: bool,
    batch_first: bool,
) -> Results:
    """`input` is packed data or has three axes. A state is `[layers * directions, batch, ...]`."""
    if batch_sizes is None:
        input = input.transpose(0, 1) if batch_first else input
        if not input.shape[0]:
            raise RuntimeError("the input must have at least one step")
    directions = 1 + bidirectional
    each = len(parameters) // (layers * directions)
    x, finals = input.flatten(0, -2), []
    for layer in range(layers):
        x = functional.dropout(x, dropout) if layer and dropout else x
        key, outputs = f"{cell}_stacked" if layer else cell, []
        for direction in range(directions):
            index = layer * directions + direction
            own = [state[index] for state in states], parameters[index * each : (index + 1) * each]
            # A lower layer's output is ours alone, unless a backward pass will want it.
            spare = layer > 0 and not (bidirectional or torch.is_grad_enabled())
            y, *final = run_layer(key, x, *own, batch_sizes, direction == 1, spare)
            outputs.append(y)
            finals.append(final)
        x = torch.cat(outputs, dim=1) if bidirectional else outputs[0]
    if batch_sizes is None:
        x = x.view(*input.shape[:2], x.shape[1])
        x = x.transpose(0, 1) if batch_first else x
    return x, *(torch.stack(state) for state in zip(*finals, strict=True))


def _as_torch_stack(cell: str, input: Tensor, *arguments: Any) -> Results:
    """`torch.lstm` and its like take `batch_sizes` first, or else `batch_first` last."""
    both: list[Any] = [None, *arguments] if isinstance(arguments[2], bool) else [*arguments, False]
    batch_sizes, hx, parameters, _, layers, dropout, training, bidirectional, batch_first = both
    states = [hx] if isinstance(hx, Tensor) else list(hx)
    return run_stack(
        "lstm_projected" if states[0].shape != states[-1].shape else cell,
        *(input, batch_sizes, states, parameters),
        layers=layers,
        dropout=dropout * training,
        bidirectional=bidirectional,
        batch_first=batch_first,
    )


def _as_torch_cell(cell: str, input: Tensor, hx: Any, *parameters: Tensor | None) -> Any:
    states = [hx] if isinstance(hx, Tensor) else list(hx)
    if input.shape[0] != states[0].shape[0]:
        raise RuntimeError(f"the input has {len(input)} rows and the state {len(states[0])}")
    _, *final = run_layer(cell, input, states, [each for each in parameters if each is not None])
    return tuple(final) if len(final) > 1 else final[0]


_TORCH_FUNCTIONS = {
    getattr(torch, f"{cell}{suffix}"): partial(handler, cell)
    for cell in ("rnn_tanh", "rnn_relu", "lstm", "gru")
    for suffix, handler in (("", _as_torch_stack), ("_cell", _as_torch_cell))
}
FUNCTIONS.update(_TORCH_FUNCTIONS)


class FusedRecurrence(TorchFunctionMode):
    """Within it torch's own recurrent modules come here too, whatever their weights."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _TORCH_FUNCTIONS.get(func, func)(*args, **(kwargs or {}))
