"""Convolutions whose inputs have a calibrated range."""

import copy

import pytest
import torch
from torch import nn

import bitlathe as bl
from bitlathe.formats.bounded import BOUND, sums_by_sign
from bitlathe.formats.canonical import deserialize, serialize
from support.guard import guarded
from tiny_models import error

STATIC = bl.Scheme(static=True)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def calibrated(layer, x, scheme=STATIC):
    return bl.quantize(copy.deepcopy(layer), scheme, calibration=[x])


def by_reference(layer, x):
    with bl.limit_isa("reference"):
        return layer(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv2d(64, 40, 1),
        lambda: nn.Conv2d(3, 20, 7, 2, 3),
        lambda: nn.Conv2d(32, 24, 3, padding=1),
        lambda: nn.Conv2d(40, 24, 2, padding=1, groups=2, padding_mode="reflect"),
        lambda: nn.Conv2d(20, 20, 3, padding=1, groups=20),
        lambda: nn.ConvTranspose2d(40, 24, 3, 2, 1),
    ],
    ids=["1x1", "first", "3x3", "grouped", "depthwise", "transposed"],
)
def test_inputs_are_rounded_to_their_range(make):
    layer = make()
    x = torch.randn(2, layer.in_channels, 9, 11) + 1
    static, beyond = calibrated(layer, x), x * 3
    assert "zero point" in bl.explain(static, x)[0].problem
    assert error(static(x), layer(x)) < 0.02
    assert error(static(guarded(beyond)), by_reference(static, beyond)) < 3e-4
    assert error(static(beyond), static(beyond.clamp(x.min(), x.max()))) < 0.01
    x[0, 0, 4, 4] = float("nan")
    assert static(x)[0].isnan().any()
    assert static(x)[1].isfinite().all()


@pytest.mark.parametrize("scheme", ["int4", "fp4"])
def test_narrower_weights_take_the_zero_point_out_too(scheme):
    layer, x = nn.Conv2d(20, 24, 3, padding=1), torch.rand(2, 20, 6, 7) - 0.2
    static = calibrated(layer, x, bl.Scheme(scheme, static=True))
    assert error(static(x), by_reference(static, x)) < 1e-5


def test_a_rotated_transposed_filter_is_not_held_to_an_unrotated_range():
    layer, x = nn.ConvTranspose2d(32, 16, 1), torch.rand(2, 32, 6, 6)
    static = calibrated(layer, x, bl.Scheme(hadamard=True, static=True))
    assert error(by_reference(static, x), layer(x)) < 0.02


def test_a_named_route_keeps_its_symmetric_levels():
    layer, x = nn.Conv2d(1, 16, 1, bias=False), torch.linspace(0, 1, 1000).view(1, 1, 10, 100)
    named = calibrated(layer, x, bl.Scheme(matmul="int8", static=True))
    levels = [len(each(x)[0, 0].unique()) for each in (named, calibrated(layer, x))]
    assert levels == [128, 255]


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_codes_overflow_nothing(isa, sign):
    layer = nn.Conv2d(43, 16, 1, bias=False)
    layer.weight.copy_(sign * torch.rand(16, 43, 1, 1) ** torch.arange(16).view(-1, 1, 1, 1))
    x = torch.rand(1, 43, 8, 8)
    static, top = calibrated(layer, x), torch.full_like(x, 2)
    assert bl.explain(static, top)[0].target == isa
    assert error(static(top), by_reference(static, top)) < 1e-6


def test_only_dense_filters_are_bounded():
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 3, groups=8), nn.Linear(64, 64))
    static = calibrated(model, torch.randn(2, 8, 6, 66))
    weights = [deserialize(static.state_dict()[f"{n}.weight"])[1] for n in range(3)]
    assert [coded.format.bounded for coded in weights] == [True, False, False]
    assert BOUND - 4 <= sums_by_sign(weights[0].codes.float() - 128).max() <= BOUND


def test_a_checkpoint_that_breaks_the_bound_is_refused():
    static = calibrated(nn.Conv2d(8, 8, 1), torch.randn(2, 8, 6, 6))
    header, coded = deserialize(static.state_dict()["weight"])
    coded.codes[0, [0, 5]] = 255
    with pytest.raises(RuntimeError, match="four of them sum to more than 128"):
        static.load_state_dict({"weight": serialize(header, coded), "bias": static.bias})
