"""Static convolutional networks, whose images a plan keeps as int8 codes."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import pad

import bitlathe as bl
from support.plans import check, left_to_pytorch, thorough
from tiny_models import error

STATIC = bl.Scheme(static=True)


def unit(inputs, outputs, taps, stride=1, groups=1):
    norm = nn.BatchNorm2d(outputs)
    for vector in (norm.weight, norm.running_var):
        vector.data.uniform_(0.5, 2)
    norm.bias.data.normal_(0, 0.1)
    return nn.Sequential(nn.Conv2d(inputs, outputs, taps, stride, taps // 2, groups=groups), norm)


class SmallResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.wide, self.narrow = unit(3, 32, 5, 2), unit(32, 32, 3), unit(32, 32, 1)
        self.down, self.shortcut = unit(32, 40, 3, 2), unit(32, 40, 1, 2)

    def forward(self, image):
        x = nn.functional.max_pool2d(self.stem(image).relu(), 3, 2, 1)
        x = (self.narrow(self.wide(x).relu()) + x).relu()
        return (self.down(x) + self.shortcut(x)).relu().mean((2, 3))


def twins(model, image, scheme=STATIC, **options):
    eager = bl.quantize(copy.deepcopy(model.eval()), scheme, calibration=[image], **options)
    return bl.compile(copy.deepcopy(eager)), eager


def edges(model, image):
    """What each convolution reads and writes."""
    problems = (c.problem for c in bl.explain(model, image) if c.op == "conv")
    return [problem.split(" x ")[0].split(", ")[-1] for problem in problems]


def test_a_residual_network_stays_in_int8():
    floats, image = SmallResNet(), torch.randn(2, 3, 45, 38)
    model, eager = twins(floats, image)
    assert error(model(image), floats(image)) < 0.02
    assert error(model(image * 3), eager(image * 3)) < 0.03  # the residual saturates too
    inner, last = ["int8 into int8"] * 2, ["int8 into float32"] * 2
    assert edges(model, image) == ["float32 into int8", *inner, *last]
    text = str(bl.explain(model, image))
    assert all(words in text for words in ("hybrid", "maximum of int8", "from_code add relu"))
    assert left_to_pytorch(model, image) == []

    wider = bl.quantize(floats, STATIC, calibration=[image * 8])
    model.load_state_dict(wider.state_dict())
    assert error(model(image * 8), wider(image * 8)) < 0.01


@pytest.mark.parametrize("groups", [1, pytest.param(32, marks=thorough)])
def test_a_projected_shortcut_waits_in_bfloat16(groups):
    class Projecting(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.last = unit(3, 32, 3), unit(32, 32, 1)
            self.shortcut, self.main = unit(32, 32, 1, groups=groups), unit(32, 32, 3)

        def forward(self, image):
            x = self.stem(image).relu()
            return self.last((self.shortcut(x) + self.main(x)).relu())

    image = torch.randn(1, 3, 12, 9)
    model, eager = twins(Projecting(), image)
    assert error(model(image), eager(image)) < 0.01
    assert "int8 into bfloat16" in edges(model, image)


def test_without_a_residual_the_codes_are_those_of_the_eager_model(isa):
    layers = nn.Conv2d(5, 24, 3), nn.Conv2d(24, 17, 1), nn.ReLU6(), nn.Conv2d(17, 8, 2, padding=1)
    image = torch.randn(1, 5, 12, 9)
    model, eager = twins(nn.Sequential(*layers), image)
    assert error(model(image * 2), eager(image * 2)) < 2e-3
    assert edges(model, image) == ["float32 into int8", "int8 into int8", "int8 into float32"]


@thorough
@pytest.mark.parametrize(
    "scheme",
    [
        STATIC,
        bl.Scheme("int4", static=True),
        bl.Scheme(matmul="int8", static=True),
        bl.Scheme("uint4", codebook=True, static=True),
        bl.Scheme(hadamard=True, static=True),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_kind_of_layer(scheme, dtype):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.depthwise = unit(4, 32, 3), unit(32, 32, 3, 2, 32)
            self.left, self.right = unit(32, 16, 3), unit(32, 16, 1, groups=2)
            self.up = nn.ConvTranspose2d(32, 8, 4, 2, 1)

        def forward(self, image):
            x = nn.functional.silu(self.depthwise(self.first(image)))
            return self.up(torch.cat([self.left(x), self.right(x).sigmoid()], dim=1))

    image = torch.randn(2, 4, 14, 11, dtype=dtype)
    model, eager = twins(Mixed().to(dtype), image, scheme)
    assert error(model(image), eager(image)) < (0.01 if dtype == torch.float32 else 0.03)
    assert scheme.hadamard or edges(model, image)[-1].startswith("int8 into")


@thorough
def test_an_image_that_others_read_stays_in_float():
    class Tapped(nn.Sequential):
        def forward(self, image):
            x = self[0](image)
            return x, self[1](x)

    image = torch.randn(1, 8, 9, 9)
    model, eager = twins(Tapped(nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)), image)
    torch.testing.assert_close(model(image), eager(image), atol=0.01, rtol=0)
    assert edges(model, image) == ["float32 into float32"] * 2


class Three(nn.ModuleList):
    """A function of an image and three 1x1 layers. The second has that stride."""

    def __init__(self, function, stride=1):
        super().__init__(nn.Conv2d(8, 8, 1, step) for step in (1, stride, 1))
        self.function = function

    def forward(self, image):
        return self.function(image, *self)


def uneven_image():
    """Channels-last, so that the last layer's epilogue writes the result."""
    image = torch.randn(2, 6, 6, 8).movedim(-1, 1)
    image[1, :, 1, 1] *= 20
    return image


@thorough
@pytest.mark.parametrize(
    ("function", "stride"),
    [
        (lambda x, a, b, c: ((y := a(x)) + c(x), b(y[:1])), 1),
        (lambda x, a, b, c: ((y := a(x)) + c(x), b(y)), 2),
        (lambda x, a, b, c: (b(y := a(x)) / y, c(x)), 1),
    ],
    ids=["convolved in part", "convolved with gaps", "a divisor"],
)
def test_a_residual_that_codes_would_spoil_stays_in_float(function, stride):
    image = uneven_image()
    model, eager = twins(Three(function, stride), image)
    assert error(model(image)[0], eager(image)[0]) < 1e-3


@thorough
def test_an_epilogue_may_use_its_sums_again_and_again():
    def compounded(x, a, b, c):
        x = c(b(a(x)))
        for _ in range(30):
            x = x + x * 0.1
        return x

    image = uneven_image()
    model, eager = twins(Three(compounded), image)
    assert error(model(image), eager(image)) < 0.01


@thorough
def test_an_image_that_is_padded_by_hand_stays_in_int8():
    def padded(x, a, b, c):
        return c(pad(b(pad(a(x).relu(), (0, 0, 0, 0))), (0, 1, 2, 1), value=0.5))

    image = uneven_image()
    model, eager = twins(Three(padded), image)
    assert error(model(image), eager(image)) < 0.01
    assert [edge.split()[0] for edge in edges(model, image)] == ["float32", "int8", "int8"]
    assert left_to_pytorch(model, image) == []


@thorough
@pytest.mark.parametrize("dynamic", [False, True])
def test_padding_of_any_tensor(dynamic):
    def padded(x):
        return (
            pad(x, (1, 2)),
            pad(x.mT * 2, (0, 0, 3, 0, 1, 1), value=-torch.inf) + 1,
            pad(x[None].movedim(-1, 1), (1, 0, 0, 2)),
            pad(x > 0, (1, 0), value=True),
            pad(x.long(), (0, 1), value=7),
            pad(x.bfloat16(), (2, 2), value=0.1),
            pad(x[:, :0], (1, 1, 1, 1), value=3),
            pad(x, (-1, 1)),
        )

    choices = check(padded, torch.randn(2, 3, 5), dynamic=dynamic)
    assert not any("pad" in choice.op for choice in choices)


@thorough
def test_the_mean_of_a_large_image_does_not_drift():
    image = torch.full((1, 1500, 1500, 2), 1.3).movedim(-1, 1)
    check(lambda x: x.mean((2, 3)), image)


@thorough
def test_a_large_depthwise_layer_adds_its_residual_at_the_borders_too():
    class Block(nn.Sequential):
        def forward(self, image):
            return (self[0](image) + image).relu()

    image = torch.randn(3, 70, 70, 32).movedim(-1, 1)
    model, eager = twins(Block(unit(32, 32, 3, groups=32)), image, bl.Scheme())
    for batch in (1, 3, 2):
        torch.testing.assert_close(model(image[:batch]), eager(image[:batch]))
    assert left_to_pytorch(model, image) == []


@thorough
def test_one_plan_serves_every_batch():
    image = torch.randn(5, 3, 30, 30)
    model, _ = twins(SmallResNet(), image)
    alone = torch.cat([model(sample.clone()) for sample in image.split(1)])
    for batch in (2, 5, 3):
        assert error(model(image[:batch].clone()), alone[:batch]) < 1e-6
    assert left_to_pytorch(model, image) == []
