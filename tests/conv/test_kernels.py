"""The generated kernels for quantized filters, against torch and the reference."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import bitlathe as bl
from bitlathe.jit.scratch import scratch
from bitlathe.kernels import steps
from bitlathe.kernels.cpu.conv import narrow
from bitlathe.kernels.tables.conv import CONV
from support.guard import guarded

PLAIN = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
TRANSPOSED = {1: nn.ConvTranspose1d, 2: nn.ConvTranspose2d, 3: nn.ConvTranspose3d}
# (groups, inputs of each, outputs of each)
WIDE = [(1, 1, 1), (1, 3, 20), (1, 12, 16), (1, 64, 33), (2, 5, 9), (3, 32, 24)]
DEPTHWISE = [(2, 1, 1), (16, 1, 1), (37, 1, 1)]

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def error(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return float(
        (actual.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-9)
    )


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def kernel_of(layer, x):
    (choice,) = bl.explain(layer, x)
    return choice.kernel


@st.composite
def layers_and_inputs(draw, channels, ranks=(1, 2, 3)):
    rank, (groups, inputs, outputs) = draw(st.sampled_from(ranks)), draw(st.sampled_from(channels))

    def sizes(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    options = {"stride": sizes(1, 3), "padding": sizes(0, 3), "dilation": sizes(1, 3)}
    if transposed := draw(st.booleans()):
        options["output_padding"] = [draw(st.integers(0, n - 1)) for n in options["stride"]]
    else:
        options["padding_mode"] = draw(
            st.sampled_from(["zeros", "reflect", "replicate", "circular"])
        )
        if draw(st.booleans()):
            options |= {"stride": 1, "padding": draw(st.sampled_from(["same", "valid"]))}
    make = (TRANSPOSED if transposed else PLAIN)[rank]
    layer = make(
        groups * inputs,
        groups * outputs,
        sizes(1, 4),
        groups=groups,
        bias=draw(st.booleans()),
        **options,
    )
    x = torch.randn(
        draw(st.integers(1, 3)), groups * inputs, *sizes(1, {1: 500, 2: 30, 3: 7}[rank])
    )
    try:
        assume(layer(x).numel())
    except RuntimeError:
        assume(False)
    return layer, x


@pytest.mark.parametrize("channels", [WIDE, DEPTHWISE], ids=["wide", "depthwise"])
@settings(max_examples=60)
@given(data=st.data())
def test_any_geometry_matches_torch_and_the_reference(isa, channels, data):
    layer, x = data.draw(layers_and_inputs(channels))
    layer = bl.quantize(layer, bl.Scheme(matmul="int16"))
    y = layer(guarded(x))
    assert kernel_of(layer, x).endswith(isa)
    assert y.is_contiguous()
    assert error(y, bl.dequantize(layer)(x)) < 2e-4
    with bl.limit_isa("reference"):
        assert error(y, layer(x)) < 2e-6


@pytest.mark.parametrize("channels", [WIDE, DEPTHWISE], ids=["wide", "depthwise"])
@given(data=st.data())
def test_channels_last_gives_the_same_bits(channels, data):
    layer, x = data.draw(layers_and_inputs(channels, ranks=(2, 3)))
    layer, last = (
        bl.quantize(layer, bl.Scheme(matmul="int16")),
        guarded(x.movedim(1, -1)).movedim(-1, 1),
    )
    y = layer(last)
    assert torch.equal(y, layer(x))
    assert y.movedim(1, -1).is_contiguous() or last.is_contiguous()


@pytest.mark.parametrize(
    "scheme",
    [
        bl.Scheme("int4"),
        bl.Scheme("uint8", matmul="int8", group_size=64),
        bl.Scheme("fp8", matmul="fp8", group_size=24),
        bl.Scheme("int8", hadamard=True, svd_rank=4),
    ],
    ids=str,
)
def test_formats_and_routes_follow_the_reference(scheme):
    for layer in nn.Conv2d(40, 24, 3, padding=1), nn.ConvTranspose2d(80, 24, 3, 2, 1, groups=2):
        layer, x = bl.quantize(layer, scheme), torch.randn(2, layer.in_channels, 6, 9)
        assert "patches" in kernel_of(layer, x)
        with bl.limit_isa("reference"):
            expected = layer(x)
        assert error(layer(x), expected) < (1e-4 if scheme.hadamard else 2e-6)


@settings(max_examples=40)
@given(data=st.data())
def test_depthwise_in_place_gives_the_same_bits(data):
    layer, x = data.draw(layers_and_inputs([(16, 1, 1), (176, 1, 1), (8, 2, 2)], ranks=(2, 3)))
    layer, last = bl.quantize(layer), guarded(x.movedim(1, -1)).movedim(-1, 1)
    with patch.object(narrow, "_BYTES_FOR_A_TAP", 0):
        assert torch.equal(layer(last), layer(x))


@pytest.mark.parametrize(("inputs", "outputs", "rank"), [(4, 4, 0), (1, 2, 2)])
def test_narrow_groups_take_a_lane_each(inputs, outputs, rank):
    layer = bl.quantize(
        nn.Conv2d(9 * inputs, 9 * outputs, 3, groups=9), bl.Scheme("int4", svd_rank=rank)
    )
    x = torch.randn(2, 9 * inputs, 11, 12)
    assert "narrow" in kernel_of(layer, x)
    assert error(layer(guarded(x)), bl.dequantize(layer)(x)) < 2e-6


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(32, 5, 3), (3, 32, 3, 3)),
        (nn.Conv2d(160, 40, 3, padding=1, padding_mode="reflect"), (2, 160, 15, 17)),
        (nn.Conv2d(64, 128, 3, padding=(0, 2), groups=2), (1, 64, 9, 150)),
        (nn.Conv3d(32, 16, (1, 3, 3), padding=1), (2, 32, 3, 5, 6)),
    ],
    ids=str,
)
def test_winograd_is_as_good_as_the_filter(isa, layer, shape):
    layer, x = bl.quantize(layer), torch.randn(shape)
    assert kernel_of(layer, x) == f"conv.winograd.{isa}"
    assert error(layer(guarded(x)), bl.dequantize(layer)(x)) < 3e-4


def test_winograd_sums_do_not_overflow():
    """With constant filters and inputs, one point of the transform has every extreme at once."""
    layer = nn.Conv2d(512, 2, 3, bias=False)
    layer.weight[0], layer.weight[1] = 1, -1
    y = bl.quantize(layer)(torch.ones(1, 512, 6, 6))
    expected = torch.tensor([4608.0, -4608.0]).view(1, 2, 1, 1).expand_as(y)
    torch.testing.assert_close(y, expected)


def test_an_outlier_channel_does_not_spoil_auto():
    layer, x = nn.Conv2d(64, 32, 3), torch.randn(1, 64, 12, 12)
    layer.weight[:, 7], x[:, 7] = 0, 200
    assert error(bl.quantize(layer)(x), layer(x)) < 0.03


EACH_KERNEL = [
    pytest.param(lambda: nn.Conv2d(32, 40, 3, padding=1), id="winograd"),
    pytest.param(lambda: nn.Conv2d(32, 40, 1), id="pointwise"),
    pytest.param(lambda: nn.Conv2d(32, 40, 3, stride=2), id="patches"),
    pytest.param(lambda: nn.Conv2d(32, 32, 3, groups=32), id="depthwise"),
]


@pytest.mark.parametrize("make", EACH_KERNEL)
def test_a_sample_depends_on_neither_its_batch_nor_the_threads(make):
    layer, x = bl.quantize(make()), torch.randn(3, 32, 21, 13)
    x[0] *= 1000
    x[2, 3, 4, 4] = torch.nan
    together, threads = layer(x), torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        assert torch.equal(layer(x[1:2]), together[1:2])
    finally:
        torch.set_num_threads(threads)
    assert together[2].isnan().any()


@pytest.mark.parametrize("make", EACH_KERNEL)
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("at", ["start", "end"])
def test_no_access_leaves_its_tensor(make, last, at, monkeypatch):
    layer, x = bl.quantize(make()), torch.randn(2, 32, 9, 11)
    x = channels_last(x) if last else x
    chosen, choose = [], CONV.choose
    monkeypatch.setattr(CONV, "choose", lambda problem: chosen.append(choose(problem)) or chosen[0])
    expected = layer(x)

    def fenced(tensor):
        memory = guarded(tensor.as_strided([tensor.numel()], [1]), at=at)
        return memory.as_strided(tensor.shape, tensor.stride())

    out = fenced(torch.zeros_like(expected))
    chosen[0][1](fenced(x), fenced(layer.weight._packed), fenced(layer.bias), out)
    assert torch.equal(out, expected)


@pytest.mark.parametrize("make", EACH_KERNEL)
def test_zeros_give_exactly_the_bias(make):
    layer = bl.quantize(make())
    y = layer(torch.zeros(1, 32, 5, 5))
    assert torch.equal(y, layer.bias.view(1, -1, 1, 1).expand_as(y))


@pytest.mark.parametrize("make", EACH_KERNEL[2:])
def test_halves_are_summed_in_float(make):
    layer, x = bl.quantize(make()).bfloat16(), torch.randn(2, 32, 9, 19).bfloat16()
    y = layer(x)
    assert torch.equal(y, layer.float()(x.float()).bfloat16())


def test_scratch_memory_does_not_grow_with_the_image(monkeypatch):
    sizes = []
    monkeypatch.setattr(steps, "scratch", lambda size: sizes.append(size) or scratch(size))
    for layer in (
        nn.Conv2d(8, 8, 5),
        nn.Conv2d(8, 8, 3, dilation=100),
        nn.ConvTranspose2d(8, 2, 2, 2),
    ):
        bl.quantize(layer)(torch.zeros(1, 8, 400, 400))
    assert max(sizes) / torch.get_num_threads() < 256 << 10
