"""Everything around the kernels, on another device."""

from copy import deepcopy

import pytest
import torch
from torch import nn

import bitlathe as bl
from bitlathe.formats.routes import ROUTES
from bitlathe.kernels.reference.linear import multiply

pytestmark = pytest.mark.gpu

SCHEME = bl.Scheme("int8", matmul="int8")
TOKENS = torch.tensor([[3, 1, 39]])


def make_model():
    return nn.Sequential(nn.Embedding(40, 64), nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 32))


def test_a_model_moves_saves_and_loads(device, tmp_path):
    floats, tokens = make_model(), TOKENS.to(device)
    with bl.limit_isa("reference"):
        model = bl.quantize(deepcopy(floats), SCHEME)
        expected = model(TOKENS)
    model.to(device)
    assert [choice.target for choice in bl.explain(model, tokens)] == ["cuda"] * 3
    actual = model(tokens)
    torch.testing.assert_close(actual.cpu(), expected)
    bl.save(model, tmp_path)
    assert torch.equal(bl.load(tmp_path, model=make_model()).to(device)(tokens), actual)
    made_there = bl.quantize(floats.to(device), SCHEME)
    torch.testing.assert_close(made_there(tokens), actual, rtol=0, atol=0.02)


def test_compiling_and_gradients(device):
    layer = bl.quantize(nn.Linear(64, 32), SCHEME).to(device)
    x = torch.randn(3, 64, device=device, requires_grad=True)
    backend = "inductor" if device == "cuda" else "aot_eager"
    y = torch.compile(layer, fullgraph=True, backend=backend)(x)
    assert torch.equal(y, layer(x))
    y.sum().backward()
    torch.testing.assert_close(x.grad[0], layer.weight.float().sum(0))


@pytest.mark.parametrize(
    "scheme", ["nf4", bl.Scheme("int4", codebook=True, hadamard=True)], ids=str
)
def test_the_reference_needs_neither_the_cpu_nor_float64(scheme):
    weight = bl.QWeight.from_float(torch.randn(16, 64), scheme).to("meta")
    matrix = weight._layout.unpack(weight._buffer)
    for route in ROUTES.values():
        result = multiply(torch.empty(3, 64, device="meta"), matrix, route)
        assert (result.device.type, result.dtype) == ("meta", torch.float32)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the interpreter has no CUDA graphs")
@pytest.mark.parametrize("count", [1, 20, 600])
@pytest.mark.parametrize("scheme", [SCHEME, "nf4", bl.Scheme("fp8", matmul="fp8")], ids=str)
@torch.no_grad()
def test_cuda_graphs(scheme, count):
    model = bl.quantize(make_model().bfloat16(), scheme).cuda()
    tokens, graph = torch.zeros(count, dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
    model(tokens)
    with torch.cuda.graph(graph):
        out = model(tokens)
    tokens.random_(40)
    graph.replay()
    assert torch.equal(out, model(tokens))
