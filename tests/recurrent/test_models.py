"""Recurrent layers in whole models: converting, copying, saving and tracing."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import bitlathe as bl
from support.recurrent import error, packed, with_gradients


class Tagger(nn.Module):
    def __init__(self, make=nn.LSTM, inputs=32):
        super().__init__()
        self.rnn = make(inputs, 32, 2, batch_first=True)

    def forward(self, x):
        self.rnn.flatten_parameters()
        return self.rnn(x)[0]


@pytest.fixture
def x():
    return torch.randn(3, 4, 32)


@pytest.mark.parametrize("name", ["RNN", "LSTM", "GRU", "RNNCell", "LSTMCell", "GRUCell"])
def test_torchs_modules_become_ours_and_torchs_again(name, x):
    module = getattr(nn, name)(32, 32)
    quantized = bl.quantize(module)
    assert type(module) is getattr(nn, name) and type(quantized) is getattr(bl.nn, name)
    assert [row.kind for row in bl.report(quantized)] == ["recurrent"] * 2
    assert "int8" in repr(quantized)
    restored = bl.dequantize(quantized)
    assert type(restored) is type(module)
    assert 0 < error(quantized(x[0]), module(x[0])) < 0.02
    assert 0 < error(restored(x[0]), module(x[0])) < 0.02


def test_our_modules_stay_ours(x):
    module = bl.nn.GRU(32, 32, linear_before_reset=False)
    restored = bl.dequantize(bl.quantize(module))
    assert type(restored) is bl.nn.GRU and error(restored(x), module(x)) < 0.02


def test_the_float_weights_are_freed():
    model = Tagger()
    weight = weakref.ref(model.rnn.weight_hh_l1)
    bl.quantize(model)
    gc.collect()
    assert weight() is None


def test_a_small_input_matrix_stays_float_beside_quantized_ones():
    model, x = Tagger(inputs=1), torch.randn(3, 4, 1)
    expected = model(x)
    assert [row.scheme is None for row in bl.report(bl.quantize(model))] == [True] + [False] * 3
    assert error(model(x), expected) < 0.02


def test_a_subclass_keeps_its_code_and_gets_the_kernels(x):
    class Doubled(nn.LSTM):
        def forward(self, input):
            return super().forward(input)[0].data * 2

    module = Doubled(32, 32, 2)
    inputs = [x, packed([2, 3, 1], 32)]
    expected = [module(each) for each in inputs]
    bl.quantize(module).to(torch.float32)
    assert [choice.op for choice in bl.explain(module, x)] == ["recurrent"] * 2
    assert type(module) is Doubled and error([module(each) for each in inputs], expected) < 0.02


def test_quantize_dynamic(x):
    model = Tagger()
    quantized = bl.quantize_dynamic(model)
    assert type(quantized.rnn) is bl.nn.LSTM and 0 < error(quantized(x), model(x)) < 0.02


@pytest.mark.parametrize("static", [False, True])
def test_copies_and_checkpoints_give_the_same_bits(static, x, tmp_path):
    scheme = bl.Scheme("int8", static=static)
    model, other = (bl.quantize(Tagger(), scheme, calibration=[each]) for each in (x, x * 2))
    other(x)
    other.load_state_dict(model.state_dict())
    bl.save(model, tmp_path / "model")
    with torch.device("meta"):
        skeleton = Tagger()
    loaded = bl.load(tmp_path / "model", model=skeleton)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), other, loaded):
        assert torch.equal(twin(x), model(x))


def test_a_layer_left_in_float_loads_into_a_skeleton(x, tmp_path):
    model = bl.quantize(Tagger(), layers={"rnn": None})
    bl.save(model, tmp_path / "model")
    with torch.device("meta"):
        skeleton = Tagger()
    assert torch.equal(bl.load(tmp_path / "model", model=skeleton)(x), model(x))


def test_casts_and_modes(x):
    with torch.inference_mode():
        model = bl.quantize(Tagger())
        expected = model(x)
    assert torch.equal(model(x), expected)
    half = bl.quantize(Tagger()).to(torch.bfloat16)
    half.load_state_dict(model.state_dict())
    assert half(x.bfloat16()).dtype == torch.bfloat16
    assert error(half(x.bfloat16()), expected) < 0.03


def test_export_makes_a_node_of_each_layer(x):
    model = bl.quantize(Tagger())
    steps = {"x": {1: torch.export.Dim("steps", min=2)}}
    program = torch.export.export(model, (x,), dynamic_shapes=steps)
    assert sum("recurrent" in str(node.target) for node in program.graph.nodes) == 2
    longer = torch.randn(3, 9, 32)
    assert torch.equal(program.module()(longer), model(longer))


@pytest.mark.parametrize("quantize", [False, True])
def test_a_compiled_cell_trains(quantize, x):
    cell = bl.quantize(nn.LSTMCell(32, 32)) if quantize else bl.nn.LSTMCell(32, 32)
    compiled = torch.compile(cell, fullgraph=True, backend="aot_eager")
    rows = x[0].clone().requires_grad_()
    assert error(with_gradients(compiled, rows), with_gradients(cell, rows)) < 1e-6


def test_a_compiled_model_runs(x):
    model = bl.quantize(Tagger())
    assert torch.equal(torch.compile(model, backend="aot_eager")(x), model(x))
