"""What plain int8 chooses for each weight, and the errors that each choice prevents."""

import copy

import pytest
import torch
from torch import nn

import bitlathe as bl
from bitlathe.formats.slices import read_slice
from tiny_models import error

UNROTATED = bl.Scheme("int8", hadamard=False)


def formats(model):
    weights = (p for p in model.parameters() if hasattr(p, "_qweight"))
    return [str(weight._qweight._header.format) for weight in weights]


def loss(layer, x, scheme="int8", **options):
    return error(bl.quantize(copy.deepcopy(layer), scheme, **options)(x), layer(x))


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (lambda: nn.Linear(576, 64), "int8 in groups of 256, Hadamard 256"),
        (lambda: nn.Linear(384, 64), "int8 in groups of 256, Hadamard 128"),
        (lambda: nn.Linear(101, 64), "int8 in groups of 256, Hadamard 64"),
        (lambda: nn.Linear(20, 64), "int8 per row"),
        (lambda: nn.Conv2d(512, 256, 1), "int8 in groups of 256, Hadamard 256"),
        (lambda: nn.Conv2d(128, 256, 1), "int10 per row"),
        (lambda: nn.Conv2d(64, 256, 1), "int12 per row"),
        (lambda: nn.Conv2d(3, 64, 7), "int12 per row"),
        (lambda: nn.Conv2d(64, 64, 3), "int8 per row"),
        (lambda: nn.Conv2d(64, 64, 3, groups=64), "int8 per row"),
        (lambda: nn.ConvTranspose2d(64, 64, 2), "int8 per row"),
        (lambda: nn.LSTMCell(64, 64), "int8 per row"),
    ],
)
def test_the_format_follows_from_the_layer(layer, expected):
    assert set(formats(bl.quantize(layer()))) == {expected}


@pytest.mark.parametrize(
    "scheme", [UNROTATED, bl.Scheme("int8", matmul="int8"), bl.Scheme("int8", group_size="row")]
)
def test_any_option_turns_the_choices_off(scheme):
    model = nn.Sequential(nn.Linear(512, 64), nn.Conv2d(64, 64, 1))
    assert formats(bl.quantize(model, scheme)) == ["int8 per row"] * 2


@pytest.mark.parametrize("calibrates", [False, True])
@pytest.mark.parametrize(("columns", "size"), [(64, 0), (24, 0), (1000, 0), (300, 1 / 200)])
def test_a_large_input_with_small_weights_does_no_harm(columns, size, calibrates):
    layer, x = nn.Linear(columns, 32), torch.randn(64, columns)
    layer.weight.data[:, 7] *= size
    x[:, 7] = 200
    assert loss(layer, x, calibration=[x] if calibrates else None) < 0.02
    assert loss(layer, x, bl.Scheme("int8", matmul="int8")) > 0.1


def test_the_projections_of_attention_share_column_scales():
    layer, x = nn.MultiheadAttention(64, 2).eval(), torch.randn(10, 1, 64)
    layer.in_proj_weight.data[:, 7], x[..., 7] = 0, 200
    with torch.no_grad():
        expected, quantized = layer(x, x, x)[0], bl.quantize(copy.deepcopy(layer))
        assert error(quantized(x, x, x)[0], expected) < 0.03
        assert error(bl.compile(quantized)(x, x, x)[0], expected) < 0.03


def test_auto_and_false_are_one_scheme_outside_plain_int8():
    layer = bl.quantize(nn.Linear(64, 32), "int4")
    assert bl.quantize(layer, bl.Scheme("int4", hadamard=False)).weight is layer.weight
    with pytest.raises(ValueError, match="already quantized"):
        bl.quantize(bl.quantize(nn.Linear(64, 32)), UNROTATED)


def test_a_head_keeps_the_differences_between_its_rows_and_stays_one_table():
    table, head = nn.Embedding(500, 128, padding_idx=0), nn.Linear(128, 500, bias=False)
    table.weight.data[1:] += 20 * torch.randn(128)
    head.weight, x = table.weight, torch.randn(8, 128)

    def differences(logits):
        return logits[:, 1:] - logits[:, 1:].mean(1, keepdim=True)

    expected, original = differences(head(x)), nn.Sequential(table, head)
    model, plain = (bl.quantize(copy.deepcopy(original), each) for each in ("int8", UNROTATED))
    assert error(differences(model[1](x)), expected) < 0.015
    assert error(differences(plain[1](x)), expected) > 0.1
    assert model[0].weight is model[1].weight
    assert not model[0](torch.tensor(0)).any()


def test_the_rows_that_make_massive_activations_are_kept_exactly():
    layer, x = nn.Linear(300, 640, bias=False), torch.randn(8, 300)
    layer.weight.data[[5, 600]] = 4 * layer.weight.data[5] + layer.weight.data[[6, 7]]
    ours, expected = bl.quantize(layer)(x), layer(x)
    assert error(ours[:, [5, 600]], expected[:, [5, 600]]) < 1e-4
    assert error(ours, expected) < 0.012


@pytest.mark.parametrize("rank", [1, 2])
def test_the_rounding_errors_of_a_filter_cancel_on_a_smooth_image(rank):
    layer = (nn.Conv1d, nn.Conv2d)[rank - 1](32, 32, 5, bias=False)
    x = torch.rand(2, 32, *[1] * rank) + 0.02 * torch.randn(2, 32, *[12] * rank)
    with bl.limit_isa("portable"):  # which rounds the inputs to 16 bits
        assert loss(layer, x) < 0.7 * loss(layer, x, UNROTATED)


def test_layers_on_one_input_rotate_it_once_in_a_plan():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.RMSNorm(300)
            self.gate, self.up = nn.Linear(300, 64), nn.Linear(300, 64)

        def forward(self, x):
            x = self.norm(x)
            return self.gate(x) * self.up(x)

    model, x = bl.quantize(Gated().eval()), torch.randn(5, 300)
    with torch.no_grad():
        expected = model(x)
        problems = [choice.problem for choice in bl.explain(bl.compile(model), x)]
        assert error(model(x), expected) < 0.01
    (encoding,) = (problem for problem in problems if "to route" in problem)
    assert "sum" in encoding  # the norm's own loop
    assert any("2 layers together" in problem for problem in problems)


@pytest.mark.parametrize("columns", [range(288), range(288, 576), range(100), range(520, 576)])
def test_a_slice_keeps_the_runs_that_overlap_together(columns):
    values = torch.randn(40, 576) + 3 * torch.randn(576)
    weight = bl.QWeight.from_float(values)
    _, part = read_slice(weight._to_canonical(), range(8, 24), columns)
    first = columns.start // 256 * 256 if columns.start < 256 else 256
    expected = weight.dequantize()[8:24, first : first + part.codes.shape[1]]
    assert first + part.codes.shape[1] >= columns.stop
    assert error(part.values(), expected) < 1e-6
