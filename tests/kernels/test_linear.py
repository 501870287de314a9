"""The generated linear kernels against the reference."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bitlathe as bl
from bitlathe.formats.canonical import Header
from bitlathe.formats.routes import ROUTES
from bitlathe.formats.scheme import weight_format
from bitlathe.formats.weights import Coded
from bitlathe.kernels import steps
from bitlathe.kernels.problems.linear import MANY_ROWS, LinearProblem
from bitlathe.kernels.tables.linear import LINEAR
from support.guard import guarded

INTEGER_ROUTES = ("int8", "int8_grouped", "int16")
MAIN_SCHEMES = [
    bl.Scheme(weights, matmul=route)
    for weights in ("int8", "int4")
    for route in (*INTEGER_ROUTES, "dequantize")
]
MAIN_SCHEMES.append(bl.Scheme("bf16", matmul="bf16"))
ODD_SCHEMES = [
    bl.Scheme("int4", matmul="bf16"),
    bl.Scheme("int4", matmul="int8", offset=False, group_size=8),
    bl.Scheme("int8", matmul="int16", offset=True, group_size=192),
]
DEFAULTS = [bl.Scheme("int8", matmul="int16"), bl.Scheme("int4", matmul="int8_grouped")]


def label(scheme):
    return f"{scheme.weights}-{scheme.matmul}-{scheme.group_size}"


def reference(x, weight, bias=None):
    with bl.limit_isa("reference"):
        return bl.ops.linear(x, weight, bias)


def assert_matches_reference(found, x, weight, bias=None):
    """Within float32's rounding of the sum's terms, and the output type's of the result."""
    terms = (
        x.abs().float()
        @ weight.dequantize(torch.float32).abs().amax(-1, True).expand(weight.shape).T
    )
    expected = reference(x, weight, bias).float()
    allowed = 1e-6 * terms + torch.finfo(x.dtype).eps * expected.abs() + 1e-7
    assert found.dtype == x.dtype
    assert ((found.float() - expected).abs() <= allowed).all()


def around(*edges):
    return sorted({size for edge in edges for size in (edge - 1, edge, edge + 1) if size})


@pytest.mark.parametrize("scheme", MAIN_SCHEMES + ODD_SCHEMES, ids=label)
@given(
    rows=st.sampled_from(around(1, 4, 6, 8, 16, 32, 48, 192)),
    columns=st.sampled_from(around(1, 4, 32, 64, 256, 512, 1024)),
    outputs=st.sampled_from(around(1, 8, 16, 32, 48)),
    with_bias=st.booleans(),
    edge=st.sampled_from(["start", "end"]),
)
def test_sizes_around_every_tile_edge_between_guard_pages(
    isa, scheme, rows, columns, outputs, with_bias, edge
):
    weight = bl.QWeight.from_float(torch.randn(outputs, columns), scheme)
    x = guarded(torch.randn(rows, columns), at=edge)
    bias = guarded(torch.randn(outputs), at=edge) if with_bias else None
    out = guarded(torch.full((rows, outputs), torch.nan), at=edge)
    route = ROUTES[scheme.matmul]
    problem = LinearProblem(weight._header.format, route, x.dtype, "cpu", min(rows, MANY_ROWS))
    choice, kernel = LINEAR.choose(problem)

    def guarded_scratch(size):
        owner = guarded(torch.full((size,), 255, dtype=torch.uint8), at=edge)
        return size, owner.data_ptr(), owner

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(steps, "scratch", guarded_scratch)
        kernel(weight._layout)(x, guarded(weight._buffer, at=edge), bias, out, rows)
    assert choice.target == isa
    assert_matches_reference(out, x, weight, bias)


@pytest.mark.parametrize(
    ("scheme", "dtype"), list(zip(DEFAULTS, [torch.bfloat16, torch.float16], strict=True))
)
@pytest.mark.parametrize("rows", [1, 41])
def test_half_inputs(isa, scheme, dtype, rows):
    weight = bl.QWeight.from_float(torch.randn(35, 36), scheme)
    x, bias = guarded(torch.randn(rows, 36).to(dtype)), guarded(torch.randn(35).to(dtype))
    assert_matches_reference(bl.ops.linear(x, weight, bias), x, weight, bias)


@pytest.mark.parametrize(
    "scheme", [s for s in MAIN_SCHEMES if s.matmul in INTEGER_ROUTES], ids=label
)
@pytest.mark.parametrize("rows", [2, 34])
def test_extreme_codes_never_saturate(isa, scheme, rows):
    columns, format, limit = 20_000, weight_format(scheme), ROUTES[scheme.matmul].limit
    low, high = 0, format.number.top_code
    pairs = torch.tensor(list(itertools.product((low, high), repeat=2)), dtype=torch.uint8)
    codes = pairs.repeat(1, columns // 2)
    scaling = torch.zeros(4, format.records(columns), format.parts, dtype=format.scale_dtype)
    scaling[..., 0] = 1
    header = Header((4, columns), torch.float32, scheme, format)
    weight = bl.QWeight._from_coded(header, Coded(format, codes, scaling))
    signs = torch.tensor([[1, 1], [-1, -1], [1, -1], [-1, 1]]).repeat(rows, columns // 2)[:rows]

    exact = (signs * limit) @ (codes.long() - format.zero_code).T
    found = bl.ops.linear((signs * limit).float(), weight)
    # Only the float total rounds, once for each segment; saturation would be off by percents.
    torch.testing.assert_close(found.double(), exact.double(), rtol=2e-5, atol=0)


@pytest.mark.parametrize("scheme", MAIN_SCHEMES, ids=label)
def test_ones_give_their_count(isa, scheme):
    found = bl.ops.linear(torch.ones(5, 64), bl.QWeight.from_float(torch.ones(32, 64), scheme))
    torch.testing.assert_close(found, torch.full((5, 32), 64.0), rtol=2e-7, atol=0)


@pytest.mark.parametrize("scheme", MAIN_SCHEMES, ids=label)
def test_a_row_ignores_its_batch_and_the_thread_count(isa, scheme):
    weight = bl.QWeight.from_float(torch.randn(200, 1100), scheme)
    x, bias = torch.randn(55, 1100), torch.randn(200)
    x[1] *= 1000
    whole, threads = bl.ops.linear(x, weight, bias), torch.get_num_threads()
    try:
        for count, rows in itertools.product((1, 3), (1, 3, 7, 55)):
            torch.set_num_threads(count)
            assert torch.equal(bl.ops.linear(x[-rows:], weight, bias), whole[-rows:])
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("scheme", MAIN_SCHEMES, ids=label)
def test_zero_rows_give_exactly_the_bias(isa, scheme):
    floats, x, bias = torch.randn(32, 64), torch.randn(6, 64), torch.randn(32)
    floats[3] = x[2] = 0
    found = bl.ops.linear(x, bl.QWeight.from_float(floats, scheme), bias)
    assert torch.equal(found[2], bias)
    assert torch.equal(found[:, 3], bias[3].expand(6))


@pytest.mark.parametrize("scheme", MAIN_SCHEMES, ids=label)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_input_spoils_its_own_row_only(isa, scheme, poison):
    x = torch.randn(6, 70)
    x[4, 69] = poison
    finite = bl.ops.linear(x, bl.QWeight.from_float(torch.randn(20, 70), scheme)).isfinite()
    assert not finite[4].any()
    assert finite[[0, 1, 2, 3, 5]].all()


@pytest.mark.parametrize("scheme", DEFAULTS, ids=label)
@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_accuracy_does_not_depend_on_the_inputs_size(isa, scheme, size):
    weight, x = bl.QWeight.from_float(torch.randn(32, 64), scheme), torch.randn(3, 64)
    expected = x @ weight.dequantize().T
    assert (bl.ops.linear(x * size, weight) / size - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_outliers(isa, weights):
    floats, x = torch.randn(32, 64), torch.randn(8, 64)
    floats[:, 7], x[:, 7] = 0, 200

    def error(route):
        weight = bl.QWeight.from_float(floats, bl.Scheme(weights, matmul=route))
        return (bl.ops.linear(x, weight) - x @ weight.dequantize().T).norm() / (x @ floats.T).norm()

    assert error("dequantize") < 1e-5
    assert error("int16") < 0.005
    assert error("auto") <= error("int8_grouped")
