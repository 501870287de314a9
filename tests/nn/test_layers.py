"""Faults that users of quantization libraries meet, on a single layer."""

import copy
import io
import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import safetensors.torch
import torch
from torch import nn

import bitlathe as bl
from tiny_models import TOKENS, TiedModel, error, mlp, same_state

BOUNDS = {"int8": 0.02, "int4": 0.15}
ROUTES = ["auto", "int8", "int8_grouped", "int16", "dequantize"]


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return nn.Linear(64, 32)


@pytest.fixture
def x():
    return torch.randn(5, 64, generator=torch.Generator().manual_seed(1))


def test_the_constructors_are_torchs_with_a_scheme(x):
    layer = bl.nn.Linear(64, 32, bias=False, scheme="int4")
    assert isinstance(layer, nn.Linear)
    assert "int4 in groups of 32" in repr(layer)
    assert error(layer(x), x @ layer.weight.dequantize().T) < 0.02
    table = bl.nn.Embedding(20, 8, padding_idx=3)
    assert isinstance(table, nn.Embedding)
    assert not table(TOKENS)[0, 0].any()


@pytest.mark.parametrize("route", ROUTES)
def test_routes_on_awkward_numbers(layer, x, route):
    scheme = bl.Scheme(matmul=route)
    layer.weight.data[3], x[2] = 0, 0
    quantized = bl.quantize(layer, scheme)
    y = quantized(x)
    assert torch.equal(y[2], layer.bias)
    assert torch.equal(y[:, 3], layer.bias[3].expand(5))

    x[1] *= 1000
    assert torch.equal(quantized(x)[0], quantized(x[:1])[0])

    wide = nn.Linear(20_000, 4, bias=False)
    signs = torch.tensor([1.0, -1.0])
    wide.weight.data = torch.cartesian_prod(signs, signs).repeat(1, 10_000)
    unrotated = bl.Scheme(matmul=route, hadamard=False)  # so that every code is extreme
    sums = bl.quantize(wide, unrotated)(wide.weight.data)
    torch.testing.assert_close(sums, wide(wide.weight.data), rtol=2e-4, atol=1e-2)


def test_an_outlier_column(layer, x):
    layer.weight.data[:, 7], x[:, 7] = 0, 200
    errors = {r: error(bl.quantize(layer, bl.Scheme(matmul=r))(x), layer(x)) for r in ROUTES}
    assert max(errors["int16"], errors["dequantize"]) < 0.02
    assert errors["auto"] <= errors["int8_grouped"]


@pytest.mark.parametrize(
    ("scheme", "shape", "dtype"),
    [
        ("int8", (67, 33), torch.float32),
        ("int4", (67, 33), torch.float32),
        ("int8", (36, 32), torch.bfloat16),
    ],
)
def test_odd_shapes_and_a_transposed_weight(scheme, shape, dtype):
    layer, x = nn.Linear(*shape, dtype=dtype), torch.randn(41, shape[0], dtype=dtype)
    y = bl.quantize(layer, scheme)(x)
    assert error(y, layer(x)) < BOUNDS[scheme]
    layer.weight.data = layer.weight.data.T.contiguous().T
    assert torch.equal(bl.quantize(layer, scheme)(x), y)


@pytest.mark.parametrize("scheme", BOUNDS)
@pytest.mark.parametrize(
    ("dtype", "weights", "inputs"),
    [
        (torch.float16, 65504, 1e-3),
        (torch.float16, 1e-3, 65504),
        (torch.float16, 2e-6, 1e3),
        (torch.bfloat16, 1e30, 1e-20),
        (torch.bfloat16, 1e-30, 1e30),
    ],
)
def test_halves_at_the_edges_of_their_range(x, scheme, dtype, weights, inputs):
    layer = nn.Linear(64, 32, bias=False, dtype=dtype)
    layer.weight.data = (torch.randn(32, 64).clamp(-1, 1) * weights).to(dtype)
    x = (x.clamp(-1, 1) * inputs).to(dtype)
    quantized = bl.quantize(layer, scheme)
    assert error(quantized(x), x.double() @ layer.weight.double().T) < BOUNDS[scheme]
    assert error(quantized.weight.dequantize(), layer.weight) < BOUNDS[scheme]
    assert 0 < bl.report(quantized)[0].error < BOUNDS[scheme]


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_safetensors(model, **options):
    other = bl.quantize(TiedModel())
    other.load_state_dict(
        safetensors.torch.load(safetensors.torch.save(model.state_dict())), **options
    )
    return other


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        through_torch_save,
        through_safetensors,
    ],
)
def test_copies_are_identical_and_independent(duplicate):
    model = bl.quantize(TiedModel(), "int4")
    expected, other = model(TOKENS), duplicate(model)
    assert other.head.weight is other.table.weight
    assert isinstance(other.body.weight, nn.Parameter)
    assert same_state(other, model)
    assert torch.equal(other(TOKENS), expected)
    other.load_state_dict(bl.quantize(TiedModel()).state_dict())
    assert not torch.equal(other(TOKENS), expected)
    assert torch.equal(model(TOKENS), expected)


def test_load_state_dict_assigns_quantizes_floats_and_names_misfits(x):
    source = bl.quantize(mlp())
    empty = bl.quantize(mlp(1)).to("meta")
    empty.load_state_dict(source.state_dict(), assign=True)
    assert torch.equal(empty(x), source(x))
    empty.to("meta").to_empty(device="cpu").load_state_dict(source.state_dict())
    assert torch.equal(empty(x), source(x))
    other = bl.quantize(mlp(2))
    other.load_state_dict(mlp().state_dict())
    assert same_state(other, source)
    with pytest.raises(RuntimeError, match="cannot load 0.weight: size mismatch"):
        other.load_state_dict(source.state_dict() | {"0.weight": source.state_dict()["3.weight"]})
    with pytest.raises(RuntimeError, match="size mismatch"):
        mlp().load_state_dict(source.state_dict())


def test_casts_keep_the_scales_and_the_ties():
    model = bl.quantize(TiedModel())
    expected, decoded = model(TOKENS), model.body.weight.dequantize()
    with torch.autocast("cpu"):
        assert model(TOKENS).dtype == torch.bfloat16
    y = model.to(torch.bfloat16)(TOKENS)
    assert y.dtype == model.body.weight.dtype == torch.bfloat16
    assert error(y, expected) < 0.02
    assert model.head.weight is model.table.weight
    assert torch.equal(model.float().cpu().body.weight.dequantize(), decoded)
    assert error(model.double()(TOKENS), expected) < 0.02
    assert model.share_memory().body.weight.is_shared()
    assert model.to("meta")(TOKENS.to("meta")).shape == expected.shape


@pytest.mark.parametrize("inside", [True, False])
def test_inference_mode_on_either_side(x, inside):
    model = mlp()
    expected = model(x)
    with torch.inference_mode(inside):
        bl.quantize(model)
    with torch.inference_mode(not inside):
        y = model.to("cpu")(x)
    assert error(y, expected) < 0.02
    if inside:
        y.sum().backward()


def test_threads_share_a_model():
    model = bl.quantize(mlp())
    inputs = [torch.randn(rows, 64) for rows in range(1, 100)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(model, inputs))
    assert all(torch.equal(y, model(x)) for x, y in zip(inputs, outputs, strict=True))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_after_the_parent_used_its_threads():
    layer, x = bl.quantize(nn.Linear(512, 512)), torch.randn(256, 512)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = layer(x).detach().numpy()
        if (child := os.fork()) == 0:
            try:
                signal.alarm(20)
                os._exit(int((layer(x).detach().numpy() != expected).any()))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
    finally:
        torch.set_num_threads(threads)


@pytest.mark.skipif(psutil.virtual_memory().available < 8 << 30, reason="needs 8 GiB of memory")
def test_an_output_of_more_than_two_billion_elements():
    layer = bl.quantize(nn.Linear(4, 1 << 15, dtype=torch.bfloat16))
    x = torch.randn((1 << 16) + 1, 4, dtype=torch.bfloat16)
    assert torch.equal(layer(x)[-1], layer(x[-1]))
