"""Generated decoding of every kind of format, on every route, against the reference."""

import pytest
import torch

import bitlathe as bl
from bitlathe.fit.inputs import Inputs
from bitlathe.formats.canonical import Header
from bitlathe.formats.catalog import NUMBERS, number_named
from bitlathe.formats.routes import ROUTES
from bitlathe.formats.scheme import weight_format
from bitlathe.formats.weights import Coded, WeightFormat
from bitlathe.jit.arguments import Arguments
from bitlathe.jit.compiler import Module
from bitlathe.jit.launch import Program
from bitlathe.jit.targets import TARGETS
from bitlathe.jit.types import F32, U8
from bitlathe.kernels.cpu.levels import Quad
from bitlathe.kernels.reference.linear import round_activations
from support.guard import guarded
from support.scale_kinds import SCALE_KINDS, with_random_numbers

S = bl.Scheme
# One for each way of decoding and multiplying. These run on every target.
EVERYWHERE = [
    S("fp4", matmul="int8_grouped"),
    S("uint6", matmul="int16", codebook=True, hadamard=True, svd_rank=5),
    S("fp8", matmul="fp8"),
]
# These differ from the above only in ways that no target can tell.
ON_THE_HOST = [
    S("uint1"),
    S("int3", offset=False, group_size=48),
    S("int7", matmul="int8", group_size="tensor"),
    S("int12", matmul="int16"),
    S("uint16", matmul="int8"),
    S("nf4"),
    S("nf4", matmul="dequantize", offset=True),
    S("int2", matmul="fp16", codebook=True),
    S("ufp7", matmul="int8", group_size=7),
    S("fp6", matmul="int16"),
    S("ufp6", matmul="dequantize"),
    S("float8_e5m2", matmul="int8_grouped"),
    S("float16", matmul="int8"),
    S("bfloat16", matmul="int16"),
    S("int4", hadamard=True, svd_rank=32),
]


def label(scheme):
    return f"{scheme.weights}-{scheme.matmul}"


def check_against_reference(weight):
    outputs, columns = weight.shape
    weight = bl.QWeight(weight._header, guarded(weight._buffer))
    x, bias = guarded(torch.randn(23, columns)), torch.randn(outputs)

    def run():
        return weight.dequantize(), bl.ops.linear(x, weight, bias)

    with bl.limit_isa("reference"):
        expected = run()
    assert "reference" not in {choice.target for choice in bl.explain(run)}
    for found, wanted in zip(run(), expected, strict=True):
        torch.testing.assert_close(found, wanted, rtol=0, atol=3e-6 * float(wanted.abs().max()))
    assert torch.equal(bl.ops.linear(x[-3:], weight, bias), run()[1][-3:])


@pytest.mark.parametrize("scheme", EVERYWHERE, ids=label)
def test_each_kind_of_decoding_on_each_target(isa, scheme):
    for shape in (35, 192), (3, 64):
        check_against_reference(bl.QWeight.from_float(torch.randn(shape), scheme))


@pytest.mark.parametrize("scheme", ON_THE_HOST, ids=label)
def test_more_formats_and_routes(scheme):
    for shape in ((50, 544), (33, 96)) if scheme.hadamard else ((50, 545), (17, 3)):
        check_against_reference(bl.QWeight.from_float(torch.randn(shape), scheme))


def test_a_codebook_for_each_group():
    format = WeightFormat(number_named("uint3"), 24, False, torch.float32, codebook="group")
    codes, levels = torch.randint(8, (19, 70), dtype=torch.uint8), torch.randn(19, 3, 8)
    header = Header((19, 70), torch.float32, S("uint3", codebook=True), format)
    weight = bl.QWeight._from_coded(header, Coded(format, codes, levels))
    assert weight.dequantize()[18, 69] == levels[18, 2, int(codes[18, 69])]
    check_against_reference(bl.QWeight._from_canonical(weight._to_canonical()))


@pytest.mark.parametrize("name", SCALE_KINDS)
def test_each_kind_of_scale(isa, name):
    for shape in (35, 600), (3, 40):
        weight = with_random_numbers(SCALE_KINDS[name], shape)
        check_against_reference(bl.QWeight._from_canonical(weight._to_canonical()))


def test_a_damaged_permutation_stays_inside_the_row():
    weight = with_random_numbers(SCALE_KINDS["permuted"], (16, 64))
    weight._layout.extras_in(weight._buffer)["permutation"][:2] = torch.tensor([-1, 2**30])
    assert bl.ops.linear(guarded(torch.ones(1, 64)), weight).isfinite().all()
    assert weight.dequantize().shape == (16, 64)
    with pytest.raises(ValueError, match="permutation is damaged"):
        bl.QWeight._from_canonical(weight._to_canonical())


def test_a_static_scale_saturates_and_still_passes_nan_on():
    seen = Inputs(None)
    seen.add(torch.randn(100, 40).clamp(-1.5, 1.0))
    weight = bl.QWeight._fit(torch.randn(20, 40), S(matmul="int8", static=True), [seen])
    assert weight._input_range == (-1.5, 1.0)
    check_against_reference(weight)
    x = torch.randn(3, 40) * 5
    assert torch.equal(bl.ops.linear(x, weight), bl.ops.linear(x.clamp(-1.5, 1.5), weight))
    x[1, 7] = torch.nan
    assert bl.ops.linear(x, weight).isnan().all(1).tolist() == [False, True, False]


def decoded_in_registers(target, format):
    """The level of every code, then its integer if the format has an image."""
    number, lanes = format.number, target.vector_bits // 8
    codes = torch.arange(max(1 << number.bits, lanes)) & number.top_code
    low, high = codes.to(torch.uint8), (codes >> 8).to(torch.uint8)
    out = torch.zeros(2, len(codes))
    arguments = Arguments("low", "high", "out")

    def generate(v):
        with v.loop(0, len(codes), lanes) as at:
            low, high = ((arguments.pointer(v, n, U8) + at).load(lanes) for n in ("low", "high"))
            quad = Quad(format, low, high if number.bits > 8 else None, None)
            for half, decode in enumerate(
                [quad.floats, quad.integers][: 1 + bool(format.integer_range)]
            ):
                for column in range(4):
                    place = half * len(codes) + column * (lanes // 4)
                    (arguments.pointer(v, "out", F32) + at + place).store(decode(column).to(F32))

    program = Program.of(Module.generate(target, {"decode": generate}).load()["decode"])
    program(arguments.pack(low.data_ptr(), high.data_ptr(), out.data_ptr()), 1)
    return codes, *out.view(2, -1, 4, lanes // 4).mT.flatten(1)


@pytest.mark.parametrize("bits", [1, 2, 3, 4, 5, 6, 7, 8, 11, 16])
def test_every_code_of_every_format_decodes_exactly(bits):
    target = TARGETS[bl.explain(bl.QWeight.from_float(torch.ones(1, 1)).dequantize)[0].target]
    for number in (number for number in NUMBERS.values() if number.bits == bits):
        format = weight_format(S(number.name))
        codes, floats, integers = decoded_in_registers(target, format)
        levels = format.grid.decode(codes)
        finite = levels.isfinite()
        assert torch.equal(floats[finite], levels[finite]), number.name
        if format.integer_range and format.integer_range.suits(127):
            wanted = (levels / format.integer_range.unit).round()
            assert torch.equal(integers[finite], wanted[finite]), number.name


@pytest.mark.parametrize(("route", "dtype"), [("fp8", torch.float8_e4m3fn), ("fp16", torch.half)])
def test_float_routes_round_as_a_cast_of_the_scaled_row(route, dtype):
    x = torch.randn(5, 300) * torch.logspace(-9, 0, 300)
    x[:, -1] = 8
    gain = torch.finfo(dtype).max / 8
    expected = (x * gain).to(dtype).double() / gain
    torch.testing.assert_close(round_activations(x, ROUTES[route]), expected, rtol=2e-7, atol=0)


@pytest.mark.parametrize("route", ROUTES)
def test_every_kind_of_storage_is_close_on_every_route(route):
    floats, x = torch.randn(24, 128), torch.randn(9, 128)
    allowed = {"int8": 0.012, "int8_grouped": 0.01, "fp8": 0.04, "bf16": 0.004}.get(route, 1e-3)
    names = ("uint2", "int5", "int16", "nf4", "fp6", "ufp4", "float8_e4m3fnuz", "fp16", "bf16")
    with bl.limit_isa("reference"):
        for scheme in (
            *(S(n, matmul=route) for n in names),
            S("int4", matmul=route, codebook=True),
        ):
            weight = bl.QWeight.from_float(floats, scheme)
            exact = x @ weight.dequantize().T
            assert (bl.ops.linear(x, weight) - exact).norm() < allowed * exact.norm(), scheme
