"""Quantized recurrent layers against the reference, the float layer and the integer arithmetic."""

import pytest
import torch
from torch import nn

import bitlathe as bl
from support.recurrent import MODULES, error, packed, random_state, with_gradients

STATIC = bl.Scheme("int8", static=True)


def reference(module, *arguments):
    with bl.limit_isa("reference"):
        return module(*arguments)


def test_each_target_follows_the_reference(isa):
    """Gates of 37 units start in the middle of the weights' panels."""
    x = packed([3, 1, 2, 1, 1, 3, 1], 45)
    module = bl.quantize(MODULES["gru_two_part"](45, 37))
    assert {choice.target for choice in bl.explain(module, x)} == {isa}
    assert error(module(x), reference(module, x)) < 0.01  # `auto` may differ by target


@pytest.mark.parametrize(
    ("cell", "scheme", "limit"),
    [
        ("lstm", "int8", 0.01),
        ("gru", "int8", 0.01),
        ("rnn_relu", "int8", 0.01),
        ("lstm_projected", bl.Scheme("nf4", hadamard=True, svd_rank=2), 0.2),
        ("lstm", "int4", 0.1),
        ("gru_two_part", STATIC, 0.03),
    ],
    ids=str,
)
def test_schemes_follow_the_reference_and_stay_close(cell, scheme, limit):
    module = MODULES[cell](44, 52, 2, bidirectional=True)
    arguments = packed([2, 5, 3, 5, 4, 1], 44), random_state(module, 6)
    quantized = bl.quantize(module, scheme, calibration=[arguments] if scheme is STATIC else None)
    assert all(row.scheme for row in bl.report(quantized))
    found = quantized(*arguments)
    assert 0 < error(found, module(*arguments)) < limit
    assert error(found, reference(quantized, *arguments)) < 2e-3  # a code may round the other way


def test_threads_and_batch_mates_change_no_bit():
    module, x = bl.quantize(nn.LSTM(20, 210)), torch.randn(30, 9, 20)
    x[:, 1] *= 1000
    together, before = module(x)[0], torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        assert torch.equal(module(x[:, 0])[0], together[:, 0])
    finally:
        torch.set_num_threads(before)


def test_ten_layers_may_share_their_memory():
    module, x = bl.quantize(nn.GRU(40, 40, 10)), torch.randn(70, 5, 40)
    before = x.clone()
    with torch.no_grad():
        in_place = module(x)
    assert error(in_place, module(x)) == 0
    assert torch.equal(x, before)


def test_an_outlier_among_the_inputs_does_no_harm():
    module, x = nn.LSTM(64, 32), torch.randn(5, 2, 64)
    module.weight_ih_l0.data[:, 7], x[..., 7] = 0, 200
    assert error(bl.quantize(module, bl.Scheme("int8", matmul="int16"))(x), module(x)) < 0.01


@pytest.mark.parametrize("scheme", ["int8", STATIC], ids=["dynamic", "static"])
def test_extreme_codes_do_not_saturate(scheme):
    """Every mix of signs, with sums that reach the edge of what a pair of products may be."""
    signs = torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1], [1, 0], [0, -1]]).repeat(1, 270)
    module = nn.GRUCell(540, 540, bias=False)
    for weight in module.parameters():
        weight.data = signs.repeat(270, 1) / 1080
    quantized = bl.quantize(module, scheme, calibration=[(signs, signs)])
    assert error(quantized(signs, signs), reference(quantized, signs, signs)) < 1e-5
    assert error(quantized(signs, signs), module(signs, signs)) < 0.02


def test_static_inference_is_the_integer_arithmetic():
    module, x = nn.LSTM(33, 20), torch.randn(6, 5, 33)
    quantized = bl.quantize(module, STATIC, calibration=[x * 0.8])  # so some inputs saturate
    assert "u8 inputs" in str(bl.explain(quantized, x))

    def grid(weight):
        low, high = weight._qweight._input_range
        scale = torch.tensor(255 / (high - low))
        return scale, (-low * scale).round()

    def codes(values, weight):
        scale, shift = grid(weight)
        return (values * scale + shift).round().clamp(0, 255)

    def product(inputs, weight, bias):
        (scale, shift), coded = grid(weight), weight._qweight._layout.unpack(weight._packed)
        levels, step = coded.codes.long() - coded.format.zero_code, coded.scaling.flatten() / scale
        return (inputs.long() @ levels.T) * step + (bias - levels.sum(1) * shift * step)

    w, u, bias_w, bias_u = quantized.parameters()
    h, c, outputs = codes(torch.zeros(5, 20), u), 0, []
    for inputs in codes(x, w):
        i, f, g, o = (product(inputs, w, bias_w) + product(h, u, bias_u)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = codes(o.sigmoid() * c.tanh(), u)
        outputs.append((h - grid(u)[1]) / grid(u)[0])
    found = quantized(x)[0]
    assert len(found.unique()) <= 256
    assert (found == torch.stack(outputs)).float().mean() > 0.98


@pytest.mark.parametrize("make", [nn.LSTMCell, bl.nn.GRUCell])
def test_one_step_from_zero_calibrates_the_state(make):
    module, x = make(32, 32), torch.randn(50, 32)
    assert error(bl.quantize(module, STATIC, calibration=[x])(x), module(x)) < 0.03


def test_static_needs_calibration():
    with pytest.raises(ValueError, match="calibration"):
        bl.quantize(nn.LSTM(32, 32), STATIC)


@pytest.mark.parametrize("scheme", ["int8", STATIC], ids=["dynamic", "static"])
def test_a_nan_is_not_rounded_away(scheme):
    x = torch.randn(3, 2, 32)
    module = bl.quantize(nn.LSTM(32, 32), scheme, calibration=[x])
    x[1, 0, 0] = torch.nan
    spoiled = module(x)[0].isnan()
    assert spoiled[1:, 0].all() and not spoiled[0].any() and not spoiled[:, 1].any()


def test_gradients_pass_through_as_for_the_decoded_weights():
    module = bl.quantize(nn.LSTM(32, 32, 2))
    decoded = bl.dequantize(module)
    for name, parameter in decoded.named_parameters():
        parameter.requires_grad = "bias" in name
    arguments = torch.randn(4, 3, 32, requires_grad=True), random_state(module, 3)
    assert error(with_gradients(module, *arguments), with_gradients(decoded, *arguments)) < 0.02


def test_only_rows_that_may_have_outliers_are_guarded_against_them():
    lstm, x = bl.quantize(torch.nn.LSTM(64, 64, num_layers=2)), torch.randn(3, 2, 64)
    first, second = (choice.problem for choice in bl.explain(lstm, x))
    if "route int8_grouped" not in first and "paired int8" not in first:
        pytest.skip("this processor multiplies all rows as int16")
    assert " and " in first
    assert " and " not in second
    assert "int8_grouped" not in second
