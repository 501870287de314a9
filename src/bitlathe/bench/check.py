"""The short suite: every operator family on one target, against the reference kernels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import bitlathe as bl


@dataclass(frozen=True)
class Case:
    name: str
    run: Callable[[], Tensor]
    tolerance: float  # relative to the largest result


@dataclass(frozen=True)
class Outcome:
    case: str
    error: float
    passed: bool


def check(target: str, count: int | None = None) -> Iterator[Outcome]:
    """A case passes if it ran on `target` and agrees with the reference.

    With `count`, only that many of the first cases run.
    """
    for case in CASES[:count]:
        with bl.limit_isa("reference"):
            expected = _seeded(case).double()
        results: list[Tensor] = []
        with bl.limit_isa(target):
            choices = bl.explain(lambda: results.append(_seeded(case)))  # noqa: B023
        error = float((results[0].double() - expected).abs().max() / expected.abs().max())
        generated = {choice.target for choice in choices} == {target}
        yield Outcome(case.name, error, generated and error <= case.tolerance)


def _seeded(case: Case) -> Tensor:
    with torch.random.fork_rng(devices=()), torch.no_grad():
        torch.manual_seed(0)
        return case.run()


def _linear(weights: str, route: str, dtype: torch.dtype) -> Tensor:
    """Row counts that reach every tile height, on sizes that fill no tile."""
    weight = bl.QWeight.from_float(torch.randn(45, 600), bl.Scheme(weights, matmul=route))
    x, bias = torch.randn(66, 600).to(dtype), torch.randn(45).to(dtype)
    return torch.cat([bl.ops.linear(rows, weight, bias) for rows in (x[:3], x[3:])])


def _exact_sums() -> Tensor:
    """Every scale is 1 and every sum is under 2**24, so nothing may round."""
    floats, x = (torch.randint(-127, 128, (rows, 1000)).float() for rows in (20, 35))
    floats[0], floats[1], x[0], floats[:, 0], x[:, 0] = 127, -127, 127, 127, -127
    return bl.ops.linear(x, bl.QWeight.from_float(floats, bl.Scheme("int8", matmul="int8")))


def _embedding() -> Tensor:
    table = bl.QWeight.from_float(torch.randn(40, 70).half(), "int4")
    return bl.ops.embedding(torch.tensor([39, 0, 17]), table)


def _elementwise(mode: str) -> Tensor:
    """Scales that make near-ties, a broadcast operand and a tail."""
    x = bl.QType("qint8", 0.02).quantize(torch.randn(9, 67))
    y = bl.QType("qint8", 0.03).quantize(torch.randn(67))
    return bl.ops.elementwise(mode, x, y, out_type=bl.QType("quint8", 0.06, 128)).codes


def _int8_gemm() -> Tensor:
    a, b = torch.randint(-128, 128, (2, 21, 700), dtype=torch.int8)
    return torch.as_tensor(bl.blas.gemm(a, b.T))


def _half_dots() -> Tensor:
    return torch.as_tensor(bl.blas.dot(*torch.randn(2, 3, 5000).half()))


def _conv() -> Tensor:
    """A filter that takes Winograd's transform where there is a word product."""
    layer = bl.quantize(torch.nn.Conv2d(32, 21, 3, padding=1))
    return torch.as_tensor(layer(torch.randn(2, 32, 7, 11)))


def _first_layer() -> Tensor:
    shapes = (1, 3, 12, 23), (5, 7, 7, 3, 4)
    x, w = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in shapes)
    return torch.as_tensor(bl.ops.conv2d(x, w, stride=2, padding=3, layout="nchw44"))


def _lstm() -> Tensor:
    """Float input weights, and quantized recurrent ones whose gates start inside a panel."""
    scheme = bl.Scheme("int8", matmul="int16")
    lstm = bl.quantize(torch.nn.LSTM(9, 37), scheme, layers={"weight_ih_l0": None})
    output: Tensor = lstm(torch.randn(3, 7, 9))[0]
    return output


def _block(x: Tensor, weight: Tensor) -> Tensor:
    """Grouped attention for one query and for many, after a norm and a layer with an epilogue."""
    hidden = functional.gelu(functional.linear(functional.layer_norm(x, [60]), weight))
    query = hidden.view(1, -1, 4, 20).transpose(1, 2)
    key, value = query[:, :2], query[:, 2:]
    attend = partial(functional.scaled_dot_product_attention, enable_gqa=True)
    return torch.cat(
        [attend(query, key, value, is_causal=True), attend(query[:, :, :1], key, value)], 2
    )


def _plan() -> Tensor:
    """With generated code off, PyTorch runs the same graph."""
    layer = bl.nn.Linear(60, 80, scheme=bl.Scheme("int8", matmul="int16"))
    return torch.compile(_block, backend="bitlathe")(torch.randn(70, 60), layer.weight)


CASES = [
    Case("linear, exact int8 sums", _exact_sums, 0),
    Case("linear, int8 x int16", partial(_linear, "int8", "int16", torch.float32), 1e-5),
    Case("linear, int4 x int8", partial(_linear, "int4", "int8_grouped", torch.float32), 1e-5),
    Case("linear, int8 x bf16", partial(_linear, "int8", "dequantize", torch.bfloat16), 2**-7),
    Case("linear, bf16 x bf16", partial(_linear, "bf16", "bf16", torch.float32), 1e-5),
    Case("conv, 3x3 int8", _conv, 1e-3),
    Case("conv2d, hybrid int8 to int16", _first_layer, 0),
    Case("recurrent, LSTM", _lstm, 2e-4),
    Case("embedding", _embedding, 2**-10),
    Case("elementwise, add", partial(_elementwise, "add"), 0),
    Case("elementwise, log_sum_exp", partial(_elementwise, "log_sum_exp"), 1 / 128),
    Case("blas, int8 gemm", _int8_gemm, 0),
    Case("blas, f16 dot", _half_dots, 2**-10),
    Case("compiled plan, norm to attention", _plan, 1e-3),
]
