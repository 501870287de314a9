"""Layers of experts and recurrent layers inside plans."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import bitlathe as bl
from support.plans import check, is_native, planned, thorough
from tiny_models import error


def test_experts_take_runs_of_rows():
    weight = bl.QWeight.from_float(torch.randn(4, 48, 64), "int8")
    bias = torch.randn(4, 48)

    def experts(x, ends):
        grouped = torch.ops.bitlathe.grouped_linear(x, weight._buffer, ends, weight._description)
        return grouped, bl.ops.linear(x.view(4, -1, 64), weight, bias)

    for ends in ([1, 1, 30, 37], [0, 2, 3, 40]):
        arguments = torch.randn(40, 64), torch.tensor(ends, dtype=torch.int32)
        assert is_native(check(experts, *arguments, tolerance=1e-3))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(64, 64, 2, batch_first=True, bidirectional=True),
        pytest.param(lambda: nn.GRU(64, 96), marks=thorough),
    ],
)
def test_recurrent_layers_at_every_length(layer):
    eager = bl.quantize(nn.Sequential(nn.Linear(32, 64), layer()).eval())
    model = bl.compile(copy.deepcopy(eager))
    for shape in [(2, 5, 32), (3, 9, 32), (4, 40, 32)]:
        x = torch.randn(shape)
        (y, states), (expected, expected_states) = planned(model, x), eager(x)
        assert error(y, expected) < 1e-3 and error(states[-1], expected_states[-1]) < 1e-3
        assert is_native(choices := bl.explain(model, x)), [c.rejected for c in choices]


def test_torchs_own_recurrent_layers_run_in_the_plan():
    eager = nn.Sequential(bl.nn.Linear(32, 64), nn.LSTM(64, 64, batch_first=True)).eval()
    model = bl.compile(copy.deepcopy(eager))
    x = torch.randn(2, 5, 32)
    assert error(planned(model, x)[0], eager(x)[0]) < 1e-5
    steps = [choice.op for choice in bl.explain(model, x)]
    assert steps.count("plan") == steps.count("recurrent") == 1
    assert type(model[1]) is nn.LSTM


@pytest.mark.parametrize("weights", ["int8", pytest.param("uint4", marks=thorough)])
def test_a_static_layer_on_a_packed_sequence(weights):
    x, state = torch.randn(9, 4, 70) + 0.5, torch.rand(1, 4, 45)
    eager = bl.quantize(nn.GRU(70, 45).eval(), bl.Scheme(weights, static=True), calibration=[x])
    model = bl.compile(copy.deepcopy(eager))
    packed = pack_padded_sequence(x, [2, 9, 5, 5], enforce_sorted=False)
    (y, h), (expected, expected_h) = planned(model, packed, state), eager(packed, state)
    assert error(y.data, expected.data) < 1e-3 and error(h, expected_h) < 1e-3
    choices = bl.explain(model, packed, state)
    assert is_native(choices) and any("u8 inputs" in choice.problem for choice in choices)
    for counts in (packed.batch_sizes.flip(0), packed.batch_sizes * 1000):
        with pytest.raises(ValueError, match="start at the batch of 4, never grow"):
            model(PackedSequence(packed.data, counts, *packed[2:]), state)
    assert torch.equal(model(packed, state)[1], h)
