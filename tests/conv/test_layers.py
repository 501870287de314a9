"""Quantized convolutions in place of torch's, as users meet them."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional

import bitlathe as bl


def network():
    return nn.Sequential(
        nn.Conv2d(3, 24, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(24, 24, 3, groups=24),
        nn.ConvTranspose2d(24, 40, 3, stride=2, groups=2, output_padding=1),
    )


def assert_close(actual, expected, tolerance=0.02):
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize(
    "name", [f"Conv{kind}{n}d" for kind in ("", "Transpose") for n in (1, 2, 3)]
)
def test_every_convolution_is_converted(name):
    original = nn.Sequential(getattr(nn, name)(6, 20, 2, stride=2, groups=2))
    model, x = bl.quantize(copy.deepcopy(original)), torch.randn(2, 6, *[5] * int(name[-2]))
    assert type(model[0]) is getattr(bl.nn, name)
    assert_close(model[0].weight.dequantize(), original[0].weight)
    assert_close(model(x), original(x))
    assert torch.equal(model(x[0]), model(x)[0])
    assert model(x[:0]).shape == original(x[:0]).shape
    assert type(bl.dequantize(model)[0]) is getattr(nn, name)


def test_the_constructors_take_a_scheme():
    layer = bl.nn.ConvTranspose2d(8, 12, 3, groups=2, scheme="int4")
    assert layer.weight.shape == (8, 6, 3, 3)
    assert "int4" in repr(layer)


def test_output_size_is_honoured():
    layer, x = nn.ConvTranspose2d(32, 32, 3, stride=2, padding=1), torch.randn(1, 32, 5, 5)
    assert_close(bl.quantize(layer)(x, output_size=(10, 10)), layer(x, output_size=(10, 10)))


def test_strided_inputs_are_as_their_copies():
    model, x = bl.quantize(network()), torch.randn(2, 3, 9, 16)
    last = x.contiguous(memory_format=torch.channels_last)
    for view in x.mT, x[..., ::2], x[:1].expand(3, -1, -1, -1), last[:, :, 1:]:
        assert torch.equal(model(view), model(view.contiguous()))


def test_outputs_can_be_viewed_even_after_dequantizing():
    layer, x = bl.quantize(nn.Conv2d(8, 8, 1)), torch.randn(2, 8, 4, 4)
    assert layer(x).view(2, -1).shape == bl.dequantize(layer)(x).view(2, -1).shape


def test_settings_changed_afterwards_take_effect():
    layer, x = nn.Conv2d(4, 20, 3, padding=1), torch.randn(1, 4, 8, 8)
    quantized = bl.quantize(layer)
    quantized(x)
    for each in layer, quantized:
        each.padding_mode, each.stride = "circular", [2, 1]
    assert_close(quantized(x), layer(x))


def test_a_subclass_keeps_its_code_and_reaches_the_kernel():
    class Causal(nn.Conv1d):
        def forward(self, x):
            return functional.conv1d(functional.pad(x, (4, 0)), self.weight, self.bias, dilation=2)

    layer, x = Causal(8, 20, 3), torch.randn(2, 8, 30)
    expected = layer(x)
    model = bl.quantize(nn.Sequential(layer))
    assert type(model[0]) is Causal
    assert [choice.op for choice in bl.explain(model, x)] == ["conv"]
    assert_close(model(x), expected)


def test_a_filter_put_to_another_use_is_decoded():
    layer, x = nn.Conv2d(8, 8, 3), torch.randn(1, 8, 6, 6)
    weight = bl.quantize(layer).weight
    for use in functional.conv_transpose2d, lambda x, w: functional.conv2d(x, w.mT):
        assert_close(use(x, weight), use(x, layer.weight))


@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_reach_the_input_and_the_biases(autocast):
    model, gradients = bl.quantize(network(), bl.Scheme(matmul="int16")), []
    x = torch.randn(2, 3, 7, 8, requires_grad=True)
    for each in model, bl.dequantize(copy.deepcopy(model)):
        with torch.autocast("cpu", enabled=autocast):
            y = each(x)
        assert y.dtype == (torch.bfloat16 if autocast else torch.float32)
        loss = y.float().square().sum()
        gradients.append(torch.autograd.grad(loss, [x, *(layer.bias for layer in each)]))
    for ours, theirs in zip(*gradients, strict=True):
        assert_close(ours, theirs, 0.02 if autocast else 1e-3)


def test_function_transforms_work():
    model, x = bl.quantize(network()), torch.randn(2, 3, 7, 8)
    assert_close(torch.vmap(model)(x), model(x), 1e-3)


def test_copies_and_checkpoints_give_the_same_output(tmp_path):
    model, x, stream = bl.quantize(network()), torch.randn(1, 3, 7, 8), io.BytesIO()
    torch.save(model, stream)
    stream.seek(0)
    bl.save(model, tmp_path)
    restored = bl.quantize(network())
    restored.load_state_dict(model.state_dict())
    moved = copy.deepcopy(model).to(memory_format=torch.channels_last)
    loaded = torch.load(stream, weights_only=False), bl.load(tmp_path, model=network())
    for other in restored, moved, *loaded:
        assert torch.equal(other(x), model(x))


def test_tracers_see_one_graph():
    model, x = bl.quantize(network()), torch.randn(2, 3, 7, 8)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True)
    assert torch.equal(compiled(x), model(x))
    exported = torch.export.export(model, (x,))
    assert str(exported.graph).count("torch.ops.bitlathe.convolution") == 3
    assert torch.equal(exported.module()(x), model(x))


@pytest.mark.parametrize(
    ("options", "shape", "message"),
    [
        ({}, (1, 5, 8, 8), "input has 5 channels; the filter needs 4"),
        ({}, (1, 4, 2, 8), "input is 2x8, too small"),
        ({}, (4, 8), "needs 3 or 4 axes"),
        ({"padding": 3, "padding_mode": "reflect"}, (1, 4, 3, 8), "padding of 3 is too wide"),
        ({"stride": 0}, (1, 4, 8, 8), "stride must be"),
    ],
)
def test_bad_input_is_named(options, shape, message):
    with torch.no_grad(), pytest.raises(ValueError, match=message):
        bl.quantize(nn.Conv2d(4, 4, 3, **options))(torch.zeros(shape))


def test_integer_images_are_refused():
    with pytest.raises(bl.UnsupportedError, match="dtype is uint8"):
        bl.quantize(nn.Conv2d(4, 4, 3))(torch.zeros(1, 4, 8, 8, dtype=torch.uint8))
