from dataclasses import replace

import pytest
import torch

import bitlathe as bl
from bitlathe.dispatch.cuda import ADA, AMPERE, HOPPER
from bitlathe.formats.canonical import Header
from bitlathe.formats.scheme import weight_format
from bitlathe.formats.weights import Coded
from support.guard import guarded
from support.scale_kinds import SCALE_KINDS, with_random_numbers

pytestmark = pytest.mark.gpu

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
TOLERANCE = {F32: 1e-5, F16: 2e-3, BF16: 1.5e-2}
ONE, FEW, MANY = 1, 5, 41  # with `staging`, one for each way to multiply


@pytest.fixture
def staging(device, monkeypatch):
    monkeypatch.setattr("bitlathe.kernels.gpu.tiling.MOST_FUSED_ROWS", MANY - 1)


def place(tensor, device):
    return guarded(tensor) if device == "cpu" else tensor.to(device)


def run(device, x, weight, bias=None):
    """The result and its kernel's name. In the interpreter, an overrun is a crash."""
    weight = bl.QWeight(weight._header, place(weight._buffer, device))
    operands, results = (
        (place(x, device), weight, bias if bias is None else place(bias, device)),
        [],
    )
    (choice,) = bl.explain(lambda: results.append(bl.ops.linear(*operands)))
    assert choice.target == "cuda"
    return results[0].cpu(), choice.kernel


def check(device, weight, rows, dtype=F32, *, biased=True):
    x = torch.randn(rows, weight.shape[1]).to(dtype)
    bias = torch.randn(weight.shape[0]).to(dtype) if biased else None
    actual, kernel = run(device, x, weight, bias)
    with bl.limit_isa("reference"):
        expected = bl.ops.linear(x, weight, bias)
    # Tensor cores keep fewer bits of a sum of fp8 products than float32 has.
    tolerance = max(TOLERANCE[dtype], 2e-3 * (device == "cuda" and "fp8" in kernel))
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max())
    return kernel


def quantized(outputs, inputs, weights="int8", **settings):
    return bl.QWeight.from_float(torch.randn(outputs, inputs), bl.Scheme(weights, **settings))


@pytest.mark.parametrize("name", SCALE_KINDS)
def test_each_kind_of_scale(device, name):
    weight = with_random_numbers(SCALE_KINDS[name], (19, 330))
    check(device, weight, FEW)
    check(device, weight, ONE)
    with bl.limit_isa("reference"):
        expected = weight.dequantize()
    torch.testing.assert_close(weight.to(device).dequantize().cpu(), expected)


def from_codes(codes, scheme, scaling=None, **changes):
    format = replace(weight_format(scheme, codes.shape), **changes)
    scaling = torch.ones(len(codes), 1, 1) if scaling is None else scaling
    header = Header(tuple(codes.shape), F32, scheme, format)
    return bl.QWeight._from_coded(header, Coded(format, codes, scaling.to(format.scale_dtype)))


@pytest.mark.parametrize(
    ("weights", "settings", "kernel"),
    [
        ("int8", {"matmul": "int8"}, "int8"),
        ("uint8", {"matmul": "int8"}, "int8"),
        ("int5", {"matmul": "int8", "group_size": "row"}, "int8"),
        ("fp8", {"matmul": "fp8"}, "fp8"),
        ("fp4", {"matmul": "fp8", "group_size": "row", "offset": True}, "fp8"),
        ("int8", {"matmul": "fp8"}, "fp16"),
        ("fp16", {"matmul": "fp16"}, "fp16"),
        ("int8", {}, "floats"),
        ("int4", {}, "floats"),
        ("int4", {"matmul": "int8_grouped"}, "floats"),
        ("fp8", {"matmul": "int16"}, "floats"),
        ("int8", {"matmul": "int8", "hadamard": True, "svd_rank": 3}, "int8"),
    ],
    ids=str,
)
def test_routes(device, staging, weights, settings, kernel):
    weight = quantized(33, 68, weights, **settings)
    for rows in (ONE, FEW, MANY):
        assert check(device, weight, rows) == f"linear.{kernel}.cuda"


@pytest.mark.parametrize(
    ("weights", "settings"),
    [
        ("int3", {"group_size": 48}),
        ("uint1", {"group_size": 7}),
        ("int12", {}),
        ("nf4", {}),
        ("fp6", {}),
        ("uint6", {"codebook": True}),
    ],
    ids=str,
)
def test_formats(device, weights, settings):
    weight = quantized(16, 96, weights, **settings)
    for rows in (ONE, FEW):
        check(device, weight, rows, biased=False)


def test_a_codebook_for_each_group(device):
    codes, levels = torch.randint(4, (16, 70), dtype=torch.uint8), torch.randn(16, 3, 4)
    weight = from_codes(codes, bl.Scheme("uint2"), levels, codebook="group", offset=False)
    for rows in (ONE, FEW):
        check(device, weight, rows)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize(
    ("weights", "route"), [("int8", "int8"), ("int8", "auto"), ("int4", "auto")]
)
def test_halves(device, staging, dtype, weights, route):
    weight = quantized(16, 64, weights, matmul=route)
    for rows in (ONE, FEW, MANY):
        check(device, weight, rows, dtype)


@pytest.mark.parametrize(
    ("capability", "kernel"), [(HOPPER, "fp8_row_wise"), (ADA, "fp8_tensor_wise"), (AMPERE, "fp16")]
)
@pytest.mark.parametrize("outputs", [32, 21])
def test_each_generation_has_its_form_of_fp8(
    device, staging, older_card, capability, kernel, outputs
):
    older_card(capability)
    weight = quantized(outputs, 70, "fp8", matmul="fp8")
    assert check(device, weight, MANY, BF16) == f"linear.{kernel}.cuda"


@pytest.mark.parametrize("route", ["int8", "dequantize"])
def test_several_tiles_slabs_and_steps(device, monkeypatch, route):
    monkeypatch.setattr("bitlathe.kernels.gpu.tiling.SLAB_BYTES", 160 * 160)
    weight = quantized(300, 150, matmul=route)
    for rows in (130, 300):
        check(device, weight, rows, F16)


def test_more_outputs_than_a_band_of_tiles(device, staging):
    check(device, quantized(1160, 32, matmul="int8"), MANY)


@pytest.mark.parametrize(("rows", "route"), [(FEW, "int8"), (FEW, "auto"), (ONE, "auto")])
def test_long_rows_are_shared_among_programs(device, rows, route):
    check(device, quantized(16, 4200 if rows == ONE else 1000, matmul=route), rows, F16)


def test_extreme_codes_sum_exactly(device, staging):
    codes = torch.tensor([[0], [255]], dtype=torch.uint8).expand(2, 4200)
    x = torch.tensor([[127.0], [-127.0]]).expand(2, 4200)
    actual, _ = run(device, x, from_codes(codes, bl.Scheme(matmul="int8")))
    assert torch.equal(actual, (x.double() @ (codes.double() - 128).T).float())


@pytest.mark.parametrize("blocks", [4128, 4129, 4 * 1033, 100_003])
def test_no_program_sums_more_than_int32_holds(device, blocks):
    from bitlathe.kernels.gpu.tiling import share_of

    for tiles in (1, 10_000):
        share = share_of(blocks, 4, tiles, 132)
        assert share * 32 * 127 * 128 < 2**31
        assert (blocks + -blocks % 4) % share == 0


def test_an_int8_row_does_not_depend_on_its_batch(device, staging):
    weight, x, bias = quantized(20, 100, matmul="int8"), torch.randn(MANY, 100), torch.randn(20)
    x[1] *= 1000
    alone, few, many = (run(device, x[:rows], weight, bias)[0][0] for rows in (ONE, FEW, MANY))
    assert torch.equal(alone, few)
    assert torch.equal(alone, many)


@pytest.mark.parametrize("route", ["int8", "fp8", "int8_grouped", "dequantize"])
def test_zeros_give_the_bias_and_nan_stays_in_its_row(device, route):
    x, bias = torch.randn(4, 40), torch.randn(16)
    x[0], x[1, 3], x[2, 39] = 0, torch.nan, torch.inf
    actual, _ = run(device, x, quantized(16, 40, matmul=route), bias)
    assert torch.equal(actual[0], bias)
    assert actual.isfinite().sum(1).tolist() == [16, 0, 0, 16]


def test_static_scales_saturate(device):
    scheme, batches = bl.Scheme(matmul="int8", static=True), [torch.randn(8, 64) / 4]
    layer = bl.quantize(torch.nn.Linear(64, 16), scheme, calibration=batches)
    with bl.limit_isa("reference"):
        expected = layer(x := torch.randn(FEW, 64))
    torch.testing.assert_close(layer.to(device)(x.to(device)).cpu(), expected)


def test_a_stack_of_matrices(device):
    weight, x = bl.QWeight.from_float(torch.randn(2, 16, 32), "int4"), torch.randn(2, 3, 32)
    floats = weight.to(device).dequantize().cpu()
    torch.testing.assert_close(run(device, x, weight)[0], x @ floats.mT, rtol=0, atol=1e-4)
