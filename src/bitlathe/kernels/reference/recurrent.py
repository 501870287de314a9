"""The recurrent cells in plain PyTorch, which autograd can follow on any device."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, sigmoid, tanh
from torch.nn.functional import linear, pad

from bitlathe.formats.routes import ROUTES, SMALLEST_ABSMAX
from bitlathe.kernels.cells import Cell
from bitlathe.kernels.problems.recurrent import (
    TOP_CODE,
    LayerCall,
    LayerMatrix,
    Outcome,
    QuantizedProduct,
    RecurrentKernel,
    RecurrentProblem,
)
from bitlathe.kernels.reference.linear import multiply

Product = Callable[[Tensor], Tensor]  # rows times one matrix, plus its bias
States = tuple[Tensor, ...]


def _vanilla(activation: Product, x: Tensor, hh: Product, h: Tensor) -> States:
    return (activation(x + hh(h)),)


def _lstm(x: Tensor, hh: Product, h: Tensor, c: Tensor) -> States:
    i, f, g, o = (x + hh(h)).chunk(4, -1)
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(c), c


def _lstm_projected(x: Tensor, hh: Product, hr: Product, h: Tensor, c: Tensor) -> States:
    h, c = _lstm(x, hh, h, c)
    return hr(h), c


def _gru(x: Tensor, hh: Product, h: Tensor, *, linear_before_reset: bool) -> States:
    (x_r, x_u, x_n), (h_r, h_u, h_n) = x.chunk(3, -1), hh(h).chunk(3, -1)
    r, u = sigmoid(x_r + h_r), sigmoid(x_u + h_u)
    n = tanh(x_n + (r * h_n if linear_before_reset else hh(r * h).chunk(3, -1)[2]))
    return (u * h + (1 - u) * n,)


_STEPS: dict[str, Callable[..., States]] = {
    "rnn_tanh": partial(_vanilla, tanh),
    "rnn_relu": partial(_vanilla, torch.relu),
    "rnn_sigmoid": partial(_vanilla, sigmoid),
    "lstm": _lstm,
    "lstm_projected": _lstm_projected,
    "gru": partial(_gru, linear_before_reset=True),
    "gru_two_part": partial(_gru, linear_before_reset=False),
}


def on_grid(values: Tensor, grid: Tensor | None) -> Tensor:
    """What the u8 codes of these values stand for."""
    if grid is None:
        return values
    scale, shift = grid
    codes = (values.float() * scale + shift).round().clamp(0, TOP_CODE)
    real: Tensor = (codes - shift) / scale
    return real.to(values.dtype)


def _in_paired_codes(rows: Tensor) -> Tensor:
    rows = rows.float()
    pairs = pad(rows, (0, rows.shape[1] % 2)).unflatten(1, (-1, 2)).sum(2)
    absmax = torch.cat([rows, pairs], 1).abs().amax(1, keepdim=True).clamp(min=SMALLEST_ABSMAX)
    limit = torch.full_like(absmax, 127)
    return (rows * (limit / absmax)).round() * (absmax / limit)


def unroll(cell: Cell, layer: LayerCall, products: Sequence[Product]) -> Outcome:
    """Run the steps with these products in place of the layer's matrices."""
    (ih, *others), step, grid = products, _STEPS[cell.name], layer.matrices[1].grid
    states: States = (on_grid(layer.states[0], grid), *layer.states[1:])
    inputs, outputs = layer.x.split(layer.schedule.sizes()), []
    for x in inputs[::-1] if layer.reverse else inputs:
        rows = x.shape[0]
        h, *rest = step(ih(x), *others, *(state[:rows] for state in states))
        outputs.append(on_grid(h, grid))
        news = zip((outputs[-1], *rest), states, strict=True)
        states = tuple(torch.cat([new, old[rows:]]) for new, old in news)
    return Outcome(torch.cat(outputs[::-1] if layer.reverse else outputs), states)


def float_product(matrix: LayerMatrix) -> Product:
    def product(rows: Tensor) -> Tensor:
        bias = None if matrix.bias is None else matrix.bias.to(rows.dtype)
        return linear(rows, matrix.data.to(rows.dtype), bias)

    return product


def _product(quantized: QuantizedProduct | None, matrix: LayerMatrix) -> Product:
    if quantized is None or matrix.layout is None:
        return float_product(matrix)
    coded = matrix.layout.unpack(matrix.data)
    route = ROUTES["dequantize"] if quantized.inputs else quantized.route

    def product(rows: Tensor) -> Tensor:
        paired = quantized.inputs == "paired int8"
        rounded = _in_paired_codes(rows) if paired else on_grid(rows, matrix.grid)
        totals = multiply(rounded, coded, route)
        return (totals if matrix.bias is None else totals + matrix.bias).to(rows.dtype)

    return product


def build(problem: RecurrentProblem) -> RecurrentKernel:
    def forward(layer: LayerCall) -> Outcome:
        with torch.autocast(problem.device, enabled=False):
            products = list(map(_product, problem.matrices, layer.matrices))
            return unroll(problem.cell, layer, products)

    return RecurrentKernel(forward)
