"""`x @ weight.T + bias` on a quantized weight."""

import torch
from torch import Tensor

from bitlathe.dispatch import ISA_LIMIT, Choice, record
from bitlathe.kernels.linear import LINEAR, settle_route
from bitlathe.kernels.problems import MANY_ROWS, LinearCall, LinearProblem
from bitlathe.ops._qweight import QWeight


def linear(x: Tensor, weight: QWeight, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` by the weight's route. The result has the type of `x`."""
    outputs, columns = weight._layout.shape
    if x.dim() == 0 or x.shape[-1] != columns:
        raise ValueError(f"the input has shape {list(x.shape)}; its last axis must be {columns}")
    if bias is not None:
        if bias.shape != (outputs,):
            raise ValueError(f"the bias has shape {list(bias.shape)}; it must be [{outputs}]")
        bias = bias.to(x.dtype).contiguous()
    rows = x.numel() // columns
    key = (x.dtype, min(rows, MANY_ROWS), ISA_LIMIT.get())
    prepared = weight._prepared.get(key)
    if prepared is None:
        prepared = weight._prepared[key] = _prepare(weight, x.dtype, rows)
    choice, call = prepared
    record(choice)
    out = x.new_empty((*x.shape[:-1], outputs))
    if rows:
        with torch.no_grad():
            call(x.contiguous(), weight._buffer, bias, out, rows)
    return out


def _prepare(weight: QWeight, dtype: torch.dtype, rows: int) -> tuple[Choice, LinearCall]:
    format, device = weight._header.format, weight.device.type
    route = settle_route(weight.scheme.matmul, format, device)
    choice, kernel = LINEAR.choose(
        LinearProblem(format, route, dtype, device, min(rows, MANY_ROWS))
    )
    return choice, kernel(weight._layout)
