"""The arithmetic of every mode, against the reference and against values worked out by hand."""

import math

import pytest
import torch
from torch.nn import functional

import bitlathe as bl
from bitlathe.formats.qtypes import CODE_TYPES
from bitlathe.jit.targets import TARGETS
from bitlathe.kernels.cpu.elementwise import bodies, kernel
from bitlathe.kernels.cpu.elementwise.functions import evaluate
from bitlathe.kernels.formulas import FORMULAS, MODES, operand_count
from bitlathe.kernels.problems.elementwise import ElementwiseProblem
from support.elementwise import check_against_reference, qtype, random_codes
from support.kernels import mapped

SCALES = {
    "near ties": (0.02, 0.03, 0.05, 0.06),
    "ties": (2**-4, 2**-3, 2**-5, 2**-3),
    "saturating": (0.31, 0.17, 0.23, 0.001),
}
# Operands or quotients that overflow or are subnormal. Only exact modes are held to these.
EXTREME_SCALES = [(3e38, 2e37, 1e30), (1e-44, 3e-45, 4e-45), (1.0, 1e-40, 1e-42), (1e9, 1e7, 1.0)]


def every_combination(dtype, scales):
    """Broadcasting pairs every code of the first operand with every code of the second."""
    type = CODE_TYPES[dtype]
    codes = torch.arange(type.lowest, type.highest + 1)
    operands = codes[:, None], codes, random_codes(dtype, (len(codes), len(codes)))
    return [
        bl.QTensor(operand, qtype(dtype, scale, middle))
        for operand, scale, middle in zip(operands, scales, (0.47, 0.52, 0.1), strict=False)
    ]


def test_the_table_has_22_unary_24_binary_and_3_ternary_modes():
    counts = [operand_count(formula) for formula in MODES.values()]
    assert [counts.count(operands) for operands in (1, 2, 3)] == [22, 24, 3]


@pytest.mark.parametrize("dtype", ["qint8", "quint8"])
@pytest.mark.parametrize("mode", MODES)
def test_every_pair_of_bytes(mode, dtype, isa):
    for *scales, out_scale in SCALES.values():
        operands = every_combination(dtype, scales[: operand_count(MODES[mode])])
        check_against_reference(mode, *operands, out_type=qtype(dtype, out_scale))


@pytest.mark.parametrize("mode", ["add", "mul", "true_div", "mod", "fuse_add_relu", "h_swish_grad"])
@pytest.mark.parametrize("scales", EXTREME_SCALES)
def test_extreme_scales(mode, scales, isa):
    operands = every_combination("quint8", scales[:2])
    check_against_reference(mode, *operands, out_type=qtype("quint8", scales[2]))


@pytest.mark.parametrize("output", CODE_TYPES)
@pytest.mark.parametrize("input", CODE_TYPES)
def test_any_type_to_any_type(input, output):
    def spanning(dtype, reach):
        return qtype(dtype, reach / CODE_TYPES[dtype].highest)

    x, y = (bl.QTensor(random_codes(input, (37, 67)), spanning(input, reach)) for reach in (3, 5))
    check_against_reference("sub", x, y, out_type=spanning(output, 4))


@pytest.mark.parametrize(
    ("mode", "input", "output", "kernel"),
    [
        ("tanh", "qint8", "quint8", ("shuffles", "table")),
        ("erf", "qint4", "qint4", ("shuffles", "table")),
        ("atan2", "qint4", "qint8", ("shuffles", "table")),
        ("exp", "quint8", "qint32", ("table",)),
        ("log_sum_exp", "qint8", "quint4", ("table",)),
        ("fuse_add_tanh", "quint8", "quint8", ("table",)),
        ("add", "quint8", "quint8", ("formula",)),
    ],
)
def test_a_table_gives_the_bits_of_the_formula(mode, input, output, kernel, isa):
    rows, columns = 263, 1001
    for scale in (0.02, 0.03):  # a table must not outlive its scales
        type, out_type = qtype(input, scale), qtype(output, 0.01)
        codes = [random_codes(input, (rows, columns)) for _ in range(operand_count(MODES[mode]))]
        whole, few = ([bl.QTensor(c[:stop], type) for c in codes] for stop in (rows, 100))
        assert check_against_reference(mode, *whole, out_type=out_type).split(".")[1] in kernel
        assert "formula" in check_against_reference(mode, *few, out_type=out_type)
        large, small = (bl.ops.elementwise(mode, *q, out_type=out_type) for q in (whole, few))
        assert torch.equal(large.codes[:100], small.codes)


@pytest.mark.parametrize("limit", ["portable", "reference"])
def test_the_rounding_rule(limit):
    values = [2.5, -2.5, 0.5, -0.5, 0.49999997, 1.4999999, 1e10, -1e10, math.inf, -math.inf]
    x = torch.tensor([*values, math.nan, -math.nan])
    steps = [3, -3, 1, -1, 0, 1]
    with bl.limit_isa(limit):
        for dtype, type in CODE_TYPES.items():
            grid = qtype(dtype, 1.0)
            ends = [type.highest, type.lowest] * 2 + [type.lowest] * 2
            assert grid.quantize(x).codes.tolist() == [s + grid.zero_point for s in steps] + ends


@pytest.mark.parametrize("dtype", CODE_TYPES)
def test_rounding_at_and_beside_every_kind_of_tie(dtype, isa):
    ties = torch.cat([torch.arange(-300, 300) + 0.5, 2.0 ** torch.arange(-150, 129)])
    ties = torch.cat([ties, ties + 0.5, ties * 1.5, -ties, torch.tensor([math.nan, -math.nan])])
    x = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])
    codes = qtype(dtype, 1.0).quantize(x).codes
    with bl.limit_isa("reference"):
        assert torch.equal(codes, qtype(dtype, 1.0).quantize(x).codes)


def test_a_tail_rounds_as_the_body_does(isa):
    twos, threes = (bl.QTensor(torch.full((67,), n), bl.QType("qint8", 1)) for n in (2, 3))
    out = bl.ops.elementwise("add", twos, threes, out_type=bl.QType("qint8", 2))
    assert out.codes.tolist() == [3] * 67


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("silu", functional.silu),
        ("gelu", functional.gelu),
        ("gelu_tanh", lambda x: functional.gelu(x, approximate="tanh")),
        ("relu", functional.relu),
        ("h_swish", functional.hardswish),
    ],
)
def test_activations_on_floats(name, expected, isa):
    x = torch.cat([torch.linspace(-20, 20, 4001), torch.tensor([math.nan])])
    actual = mapped(isa, lambda v, value: evaluate(FORMULAS[name], value), torch.float32, x)
    exact = expected(x.double()).float()
    torch.testing.assert_close(actual, exact, rtol=1e-6, atol=5e-7, equal_nan=True)


@pytest.mark.parametrize("target", ["portable", "neon", "avx512"])
@pytest.mark.parametrize("mode", ["pow", "mod", "round", "sin", "asin", "erfc"])
def test_no_mode_calls_a_library(mode, target):
    problem = ElementwiseProblem(mode, CODE_TYPES["qint8"], CODE_TYPES["qint32"], "cpu", 1)
    assembly = kernel.body_module(TARGETS[target], bodies.generate_formula, problem).assembly()
    instructions = {line.split()[0] for line in assembly.splitlines() if line.strip()}
    assert instructions & {"ret", "retq"}
    assert not instructions & {"call", "callq", "bl", "blr"}
