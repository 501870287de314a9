from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn

import bitlathe as bl

pytestmark = pytest.mark.gpu

LAYERS = {
    "strided": (partial(nn.Conv2d, 9, 20, 3, stride=2, padding=1), (2, 9, 6, 5)),
    "groups": (partial(nn.Conv1d, 20, 24, 3, padding=2, dilation=2, groups=2), (1, 20, 9)),
    "same": (partial(nn.Conv2d, 9, 16, (2, 4), padding="same"), (1, 9, 4, 5)),
    "reflect": (partial(nn.Conv1d, 12, 16, 5, padding=2, padding_mode="reflect"), (2, 12, 4)),
    "circular": (partial(nn.Conv1d, 12, 16, 3, 2, 2, padding_mode="circular"), (1, 12, 6)),
    "replicate": (
        partial(nn.Conv3d, 9, 16, 2, padding=1, padding_mode="replicate"),
        (1, 9, 2, 1, 3),
    ),
    "transposed": (partial(nn.ConvTranspose2d, 9, 16, 3, 2, 1, output_padding=1), (1, 9, 3, 2)),
}


def check(device, layer, x, route):
    return agrees(device, bl.quantize(layer, bl.Scheme(matmul=route)), x)


def agrees(device, layer, x):
    moved, results = deepcopy(layer).to(device), []
    with torch.no_grad():
        (choice,) = bl.explain(lambda: results.append(moved(x.to(device))))
        with bl.limit_isa("reference"):
            expected = layer(x)
    torch.testing.assert_close(results[0].cpu(), expected)
    assert results[0].stride() == expected.stride()
    return choice.kernel


@pytest.mark.parametrize(("route", "kernel"), [("int8", "patches.int8"), ("auto", "float_filter")])
@pytest.mark.parametrize("name", LAYERS)
def test_layers(device, name, route, kernel):
    make, shape = LAYERS[name]
    assert check(device, make(), torch.randn(shape), route) == f"conv.{kernel}.cuda"


@pytest.mark.parametrize(("route", "product"), [("int8", "int8"), ("int16", "floats")])
def test_static_filters_saturate_as_on_a_cpu(device, route, product):
    x, scheme = torch.randn(1, 9, 4, 5), bl.Scheme(matmul=route, static=True)
    layer = bl.quantize(nn.Conv2d(9, 20, 3, padding=1), scheme, calibration=[x])
    assert agrees(device, layer, x * 2) == f"conv.patches.{product}.cuda"


@pytest.mark.parametrize("route", ["int8", "int16"])
def test_channels_last_in_several_parts(device, monkeypatch, route):
    monkeypatch.setattr("bitlathe.kernels.gpu.conv._GATHERED_AT_ONCE", 24 * 12)
    monkeypatch.setattr("bitlathe.kernels.gpu.tiling.MOST_FUSED_ROWS", 16)
    x = torch.randn(1, 24, 5, 5).contiguous(memory_format=torch.channels_last)
    check(device, nn.Conv2d(24, 40, 1, groups=2), x, route)
