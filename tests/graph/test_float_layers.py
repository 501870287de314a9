"""Float products and convolutions, and convolutions of every kind and size, inside plans."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import bitlathe as bl
from support.guard import guarded
from support.plans import check, is_native, left_to_pytorch, planned, thorough
from tiny_models import error, operators


def test_a_float_mlp_is_two_products():
    eager = nn.Sequential(nn.Linear(70, 130), nn.GELU(), nn.Linear(130, 33))
    model = bl.compile(copy.deepcopy(eager))
    for rows in (50, 1, 7, 300):
        x = guarded(torch.randn(rows, 70))
        assert error(model(x), eager(x)) < 1e-6
        assert operators(model, x) == ["plan", "matmul", "matmul"]


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=thorough)])
def test_products(dtype):
    def products(a, b, c):
        return (
            (a @ b.mT + c).relu(),
            torch.baddbmm(c[0], a, b.mT, beta=0.5, alpha=2),
            a[0, :, ::2] @ b[1, 0, ::2],
        )

    a, b, c = (torch.randn(shape).to(dtype) for shape in [(3, 21, 40), (3, 19, 40), (3, 21, 19)])
    assert is_native(check(products, a, b, c, tolerance=1e-4 if dtype == torch.float32 else 0.2))


def test_float_convolutions():
    def convolutions(x, dense, depthwise, bias):
        y = F.conv2d(x, dense, bias, stride=2, padding=1, groups=2).relu()
        return (
            F.conv2d(y, depthwise, padding=2, groups=20),
            F.conv_transpose1d(y.flatten(2), dense[:, :, 0], stride=3, groups=2, output_padding=1),
        )

    shapes = (2, 6, 11, 9), (20, 3, 3, 3), (20, 1, 5, 5), (20,)
    assert is_native(check(convolutions, *(torch.randn(shape) for shape in shapes)))


def sounds():
    layers = nn.Conv1d(32, 64, 5, 2, padding=2, padding_mode="reflect"), nn.GroupNorm(4, 64)
    return nn.Sequential(*layers, nn.ConvTranspose1d(64, 32, 4, 2, 1), nn.Tanh()), (2, 32, 30)


def volumes():
    layers = nn.Conv3d(32, 32, 3, padding=1), nn.ReLU(), nn.ConvTranspose3d(32, 32, 2, 2)
    return nn.Sequential(*layers), (1, 32, 3, 4, 5)


def rotated_depthwise():
    return nn.Sequential(nn.Conv2d(200, 200, 7, groups=200)), (1, 200, 9, 9)


@pytest.mark.parametrize(
    "make", [sounds, *(pytest.param(x, marks=thorough) for x in (volumes, rotated_depthwise))]
)
def test_quantized_convolutions_of_any_rank(make):
    model, shape = make()
    scheme = bl.Scheme("int8", matmul="int16", hadamard=make is rotated_depthwise)
    eager, x = bl.quantize(model.eval(), layers={"*": scheme}), torch.randn(shape)
    model = bl.compile(copy.deepcopy(eager))
    assert error(planned(model, x), eager(x)) < 1e-3
    assert left_to_pytorch(model, x) == []


def test_static_convolutions_stay_in_the_plan_at_every_size(saving):
    layers = nn.Conv2d(32, 32, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 64, 3, padding=1)
    first, scheme = torch.randn(1, 32, 16, 16), bl.Scheme("int8", static=True)
    eager = bl.quantize(nn.Sequential(*layers).eval(), scheme, calibration=[first])
    model = bl.compile(copy.deepcopy(eager))
    expected = planned(model, first)
    for shape in [(2, 32, 23, 18), (3, 32, 17, 40), (2, 32, 50, 9)]:
        x = guarded(torch.randn(shape))
        assert error(model(x), eager(x)) < 1e-2
        assert operators(model, x) == operators(model, first)
    assert torch.equal(model(first), expected)
    assert torch.equal(model(first.repeat(2, 1, 1, 1))[1], expected[0])
    assert len(saving) == 2
