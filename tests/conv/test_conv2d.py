"""`ops.conv2d`: layouts, the hybrid variants and their conditions, and what is refused."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import bitlathe as bl
from bitlathe.ops import conv2d, filter_from_layout, filter_to_layout, from_layout, to_layout
from support.guard import guarded

BLOCKS = {"nchw": 1, "nchw44": 4, "nchw44_dot": 4, "nchw88": 8}
VARIANTS = {
    "nchw44_fp32": ("nchw44", "float32"),
    "nchw44_int8": ("nchw44", "qint8"),
    "nchw44_int8_int8_int16": ("nchw44", "int8"),
    "nchw44_int8_dot": ("nchw44_dot", "qint8"),
    "nchw88": ("nchw88", "float32"),
    "nchw88_fp16": ("nchw88", "float16"),
}
X, W, SUMS, OUT = (
    bl.QType(*t) for t in [("qint8", 0.02), ("qint8", 0.01), ("qint32", 2e-4), ("qint8", 0.1)]
)


def random(type, *shape):
    if type.startswith("float"):
        return torch.randn(shape).to(getattr(torch, type))
    dtype = {"int16": torch.int16, "qint32": torch.int32}.get(type, torch.int8)
    return torch.randint(-128, 128, shape, dtype=dtype)


def arguments(layout, type, x_shape, w_shape, *, hybrid, full_bias=False, **options):
    x, w = random(type, *x_shape), random(type, *w_shape)
    sizes = {
        name: options[name]
        for name in ("stride", "padding", "dilation", "groups")
        if name in options
    }
    out_shape = functional.conv2d(x.float(), w.float(), **sizes).shape
    bias_type = {"int8": "int16", "qint8": "qint32"}.get(type, type)
    bias = random(bias_type, *(out_shape if full_bias else (1, w_shape[0], 1, 1)))
    x = guarded(x if hybrid else to_layout(x, layout))
    w = filter_to_layout(w, layout, options.get("groups", 1), hybrid)
    bias = guarded(to_layout(bias, layout))
    if type == "qint8":
        x, w, bias, options["out_type"] = (
            bl.QTensor(x, X),
            bl.QTensor(w, W),
            bl.QTensor(bias, SUMS),
            OUT,
        )
    return {"x": x, "w": w, "bias": bias, "layout": layout, **options}


def checked_choice(given):
    """The kernel that runs, once its result is seen to be the reference's."""
    actual = conv2d(**given)
    with bl.limit_isa("reference"):
        expected = conv2d(**given)
    if isinstance(actual, bl.QTensor):
        actual, expected = actual.codes, expected.codes
    tolerance = {torch.float32: 1e-4, torch.float16: 3e-3}.get(actual.dtype, 0)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    return bl.explain(conv2d, **given)[0]


@pytest.mark.parametrize("variant", VARIANTS)
@given(data=st.data())
def test_usual_first_layers(isa, variant, data):
    layout, type = VARIANTS[variant]
    block, taps = BLOCKS[layout], data.draw(st.sampled_from([2, 3, 5, 7]))
    ranges = [(1, 2), (1, block - 1), (1, 5), (7, 30), (7, 80), (1, 2), (0, 4)]
    batch, inputs, blocks, height, width, stride, padding = (
        data.draw(st.integers(*r)) for r in ranges
    )
    shapes = (batch, inputs, height, width), (blocks * block, inputs, taps, taps)
    given = arguments(layout, type, *shapes, hybrid=True, stride=stride, padding=padding)
    assert checked_choice(given).target == isa


@pytest.mark.parametrize(
    ("variant", "filter", "options"),
    [
        ("nchw44_fp32", (8, 3, 4, 4), {}),
        ("nchw44_fp32", (8, 3, 1, 1), {}),
        ("nchw44_fp32", (8, 3, 3, 5), {"stride": (1, 2)}),
        ("nchw44_fp32", (8, 4, 3, 3), {"stride": 3}),
        ("nchw44_fp32", (8, 1, 3, 3), {"groups": 2}),
        ("nchw44_fp32", (8, 3, 3, 3), {"dilation": 2, "activation": "sigmoid"}),
        ("nchw44_int8", (8, 3, 1, 1), {"stride": 2}),
        ("nchw44_int8_dot", (8, 3, 3, 3), {"full_bias": True, "activation": "h_swish"}),
        ("nchw44_int8_int8_int16", (8, 3, 3, 3), {"activation": "relu"}),
        ("nchw88", (8, 3, 1, 4), {"flip": True, "stride": (3, 2)}),
        ("nchw88_fp16", (8, 7, 6, 6), {}),
    ],
)
def test_unusual_first_layers_run_generated_code_too(variant, filter, options):
    image = (2, filter[1] * options.get("groups", 1), 11, 13)
    choice = checked_choice(arguments(*VARIANTS[variant], image, filter, hybrid=True, **options))
    assert choice.target != "reference"


def test_bytes_are_paired_only_where_that_saves_products():
    def choice(taps):
        shapes = (1, 3, 9, 9), (8, 3, taps, taps)
        with bl.limit_isa("portable"):
            return checked_choice(arguments("nchw44", "qint8", *shapes, hybrid=True))

    assert choice(7).kernel == "conv2d.paired.portable"
    assert choice(3).kernel == "conv2d.general.portable"
    assert "5 rows or more" in choice(3).rejected["conv2d.paired.portable"]


@pytest.mark.parametrize(
    ("layout", "type", "options"),
    [
        ("nchw", "qint8", {"activation": "relu", "full_bias": True}),
        ("nchw44_dot", "int8", {}),
        ("nchw88", "float32", {"activation": "h_swish"}),
    ],
)
@pytest.mark.parametrize(("groups", "kernel"), [(1, "general"), (3, "general"), (48, "narrow")])
def test_every_form_runs_generated_code(layout, type, options, groups, kernel):
    shapes = (2, 48, 9, 21), (48, 48 // groups, 3, 2)
    given = arguments(
        layout, type, *shapes, hybrid=False, groups=groups, padding=1, stride=(2, 1), **options
    )
    assert kernel in checked_choice(given).kernel


@pytest.mark.parametrize("layout", BLOCKS)
@pytest.mark.parametrize(("inputs", "groups"), [(3, 1), (16, 1), (16, 2), (16, 16)])
def test_conversions_and_the_reference_agree_with_torch(layout, inputs, groups):
    x, w, bias = (
        torch.randn(2, inputs, 6, 7),
        torch.randn(16, inputs // groups, 3, 4),
        torch.randn(16),
    )
    blocked = filter_to_layout(w, layout, groups)
    assert torch.equal(filter_from_layout(blocked, layout, groups), w)
    with bl.limit_isa("reference"):
        image = x if inputs == 3 else to_layout(x, layout)
        y = conv2d(image, blocked, bias, groups=groups, layout=layout, flip=True)
    expected = functional.conv2d(x, w.flip(2, 3), bias, groups=groups)
    torch.testing.assert_close(from_layout(y, layout), expected, atol=1e-4, rtol=1e-4)


def test_elements_lie_where_the_layouts_say():
    x, w = torch.randn(2, 8, 3, 3), torch.randn(8, 8, 3, 2)
    assert to_layout(x, "nchw44")[1, 1, 2, 0, 3] == x[1, 7, 2, 0]
    assert filter_to_layout(w, "nchw44")[1, 0, 2, 1, 3, 2] == w[6, 3, 2, 1]
    assert filter_to_layout(w, "nchw44_dot")[1, 0, 2, 1, 2, 3] == w[6, 3, 2, 1]
    assert filter_to_layout(w[:, :3], "nchw44")[1, 2, 0, 1, 3] == w[7, 1, 2, 0]
    assert filter_to_layout(w[:, :1], "nchw44", groups=8)[1, 0, 0, 2, 1, 3] == w[7, 0, 2, 1]
    assert to_layout(X.quantize(x), "nchw88").qtype == X


def test_int16_wraps_and_never_saturates():
    x, w = (torch.full(shape, -128, dtype=torch.int8) for shape in [(1, 3, 7, 7), (1, 7, 7, 3, 4)])
    assert conv2d(x, w, layout="nchw44").flatten().tolist() == [-16384] * 4  # 147 * 2**14


def test_ties_round_away_from_zero():
    one = bl.QType("qint8", 1.0)
    x = bl.QTensor(torch.tensor([-5, -1, 1, 5]).view(1, 1, 1, 4), one)
    w = bl.QTensor(torch.ones(1, 1, 1, 1, 4, dtype=torch.int8), one)
    y = conv2d(x, w, layout="nchw44", out_type=bl.QType("qint8", 2.0))
    assert y.codes[..., 0].flatten().tolist() == [-3, -1, 1, 3]


def test_floats_have_gradients():
    x, w = (torch.randn(shape, requires_grad=True) for shape in [(1, 3, 8, 8), (8, 3, 3, 3)])
    ours = conv2d(x, filter_to_layout(w, "nchw44"), layout="nchw44")
    results = [
        torch.autograd.grad(y.square().sum(), [x, w]) for y in (ours, functional.conv2d(x, w))
    ]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)


def test_empty_and_meta_inputs_get_their_shapes():
    w = torch.zeros(2, 3, 3, 3, 4)
    assert conv2d(torch.zeros(0, 3, 8, 8), w, layout="nchw44").shape == (0, 2, 6, 6, 4)
    assert conv2d(torch.zeros(1, 3, 8, 8).to("meta"), w.to("meta"), layout="nchw44").is_meta


def codes(qtype, *shape):
    return bl.QTensor(torch.zeros(shape, dtype=torch.int8), qtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": codes(X, 1, 1, 8, 8, 8)}, r"input has shape \[1, 1, 8, 8, 8\]; nchw44 needs"),
        ({"x": codes(X, 1, 3, 8, 8, 4)}, "input has 12 channels; the filter needs 8"),
        ({"w": codes(W, 8, 8, 3, 3)}, r"filter has shape \[8, 8, 3, 3\]; nchw44 needs \[OC/4"),
        ({"w": codes(W, 2, 3, 3, 8, 4)}, "a hybrid filter needs"),
        ({"w": torch.zeros(2, 2, 3, 3, 4, 4)}, "filter is float32; like the input"),
        ({"bias": codes(SUMS, 4)}, r"bias has shape \[4\]; it must be \[8\] or \[1, 2, 1, 1, 4\]"),
        ({"bias": codes(bl.QType("qint32", 2.005e-4), 8)}, "bias scale is .*; it must be"),
        ({"bias": torch.zeros(8)}, "bias is float32; with qint8 it must be qint32"),
        ({"groups": 2}, "groups must be 1, not 2"),
        ({"dilation": 2}, "nchw44 allows only 1"),
        ({"padding": -1}, "padding must be"),
        ({"activation": "sigmoid"}, "activation is sigmoid; needs identity, relu or h_swish"),
        ({"layout": "nchw4"}, "nchw44"),
        ({"out_type": bl.QType("quint8", 1.0)}, "it must be qint8"),
        ({"out_type": None}, "out_type must be a QType"),
    ],
)
def test_what_does_not_fit_is_named(change, message):
    given = {"x": codes(X, 1, 2, 8, 8, 4), "w": codes(W, 2, 2, 3, 3, 4, 4), "out_type": OUT}
    with pytest.raises((ValueError, TypeError), match=message):
        conv2d(**{"layout": "nchw44", **given, **change})


def test_channels_that_fill_no_block_are_refused():
    with pytest.raises(ValueError, match="C a multiple of 8"):
        to_layout(torch.zeros(1, 12, 2, 2), "nchw88")
    with pytest.raises(ValueError, match="filter has 6 outputs"):
        filter_to_layout(torch.zeros(6, 3, 3, 3), "nchw44")
