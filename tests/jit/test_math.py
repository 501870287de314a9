"""The vector math against F64, over every exponent and at the edges."""

import math
from functools import cache

import pytest
import torch

from bitlathe.jit import math as vector_math
from bitlathe.jit.arguments import Arguments
from bitlathe.jit.compiler import Module
from bitlathe.jit.launch import Program
from bitlathe.jit.targets import TARGETS
from bitlathe.jit.types import F32


def erfcinv(x):
    return -torch.special.ndtri(x / 2) / math.sqrt(2)


def round_away(x):
    return (x.abs() + 0.5).floor().copysign(x)


# name: (the function in F64, the largest error in ULP that docs/elementwise.md states)
UNARY = {
    "exp": (torch.exp, 1.2),
    "expm1": (torch.expm1, 2),
    "sigmoid": (torch.sigmoid, 2.6),
    "tanh": (torch.tanh, 3),
    "log": (torch.log, 1),
    "log1p": (torch.log1p, 1),
    "sin": (torch.sin, 2),
    "cos": (torch.cos, 2),
    "asin": (torch.asin, 2.5),
    "acos": (torch.acos, 1.5),
    "erf": (torch.erf, 2.7),
    "erfc": (torch.erfc, 1),
    "erfinv": (torch.erfinv, 5),
    "erfcinv": (erfcinv, 5),
    "sqrt": (torch.sqrt, 0.5),
    "floor": (torch.floor, 0),
    "ceil": (torch.ceil, 0),
    "trunc": (torch.trunc, 0),
    "round": (round_away, 0),
}
BINARY = {"pow": (torch.pow, 0.51), "atan2": (torch.atan2, 2.5), "fmod": (torch.fmod, 0)}

ARGUMENTS = Arguments("count", "out", "x", "y")
LANES = 8
EDGES = [0, 1e-45, 1e-39, 2**-126, 0.49999997, 0.5, 1, 1.5, 2, 2.5, 3, 88.72283, 88.72284, 103.9]
EDGES += [2**23 - 0.5, 2**23 + 1, 2**24, 16367173 * 2.0**72, 3.4028235e38, math.inf, math.nan]
EDGES = torch.tensor(EDGES + [-float(edge) for edge in EDGES])


@cache
def compiled(name, isa, lanes=LANES):
    def generate(v):
        out, *operands = (ARGUMENTS.pointer(v, role, F32) for role in ARGUMENTS.names[1:])
        with v.loop(0, ARGUMENTS.integer(v, "count"), lanes) as i:
            values = [(operand + i).load(lanes) for operand in operands[: 1 + (name in BINARY)]]
            (out + i).store(getattr(vector_math, name)(*values))

    return Program.of(Module.generate(TARGETS[isa], {name: generate}).load()[name])


def run(name, isa, *operands, lanes=LANES):
    count = len(operands[0])
    padded = [torch.nn.functional.pad(operand, (0, lanes)) for operand in operands]
    out = torch.empty_like(padded[0])
    addresses = out.data_ptr(), padded[0].data_ptr(), padded[-1].data_ptr()
    compiled(name, isa, lanes)(ARGUMENTS.pack(count, *addresses), 1)
    return out[:count]


def any_floats(count):
    return torch.randint(-(2**31), 2**31, (count,)).int().view(torch.float32)


def samples(count):
    """Any bit pattern, the ranges where the functions bend, and the approaches to 1 and -1."""
    near_one = 1 - torch.rand(count // 8) ** 8
    spans = [(torch.rand(count // 2) * 2 - 1) * span for span in (1, 4, 110)]
    return torch.cat([any_floats(count), *spans, near_one, -near_one, 2 * near_one, EDGES])


def worst_error(actual, exact):
    """In units of the last place. NaN, infinities and the signs of zeros must simply agree."""
    rounded = exact.float()
    assert torch.equal(actual.isnan(), exact.isnan())
    assert torch.equal(actual[rounded.isinf()], rounded[rounded.isinf()])
    assert torch.equal(actual[exact == 0].signbit(), exact[exact == 0].signbit())
    unit = torch.exp2((exact.frexp().exponent - 24).clamp(min=-149).double())
    unit[exact == 0] = 2.0**-149
    return ((actual - exact).abs() / unit)[rounded.isfinite()].max().item()


def test_every_function_has_a_stated_error():
    assert {*UNARY, *BINARY, "gelu"} == set(vector_math.__all__)


def test_gelu_has_an_absolute_error(isa):
    x = samples(1 << 15)
    x = x[x.isfinite()]
    exact = torch.nn.functional.gelu(x.double())
    torch.testing.assert_close(run("gelu", isa, x).double(), exact, rtol=2**-23, atol=3e-7)


@pytest.mark.parametrize("name", UNARY)
def test_unary_error(name, isa):
    function, bound = UNARY[name]
    x = samples(1 << 17)
    exact = function(x.double()) + (0.0 if name == "erfcinv" else -0.0)  # erfcinv(1) is +0
    assert worst_error(run(name, isa, x), exact) <= bound


@pytest.mark.parametrize("name", BINARY)
def test_binary_error(name, isa):
    function, bound = BINARY[name]
    x, whole = samples(1 << 16), torch.randint(-40, 40, (1 << 14,)).float()
    pairs = [
        torch.stack([x, x[torch.randperm(len(x))]], dim=1),
        torch.stack([torch.randn(len(whole)) * 4, whole], dim=1),
        torch.stack([1 + torch.randn(len(whole)) * 1e-5, whole * 1e5], dim=1),
        torch.cartesian_prod(EDGES, EDGES),
    ]
    x, y = torch.cat(pairs).T.contiguous()
    assert worst_error(run(name, isa, x, y), function(x.double(), y.double())) <= bound


def test_powers_that_f32_holds_are_exact(isa):
    x, y = torch.cartesian_prod(torch.arange(-15, 16) / 4, torch.arange(7.0)).T.contiguous()
    assert torch.equal(run("pow", isa, x, y).double(), x.double() ** y.double())


@pytest.mark.parametrize("name", ["tanh", "fmod"])
@pytest.mark.parametrize("lanes", [1, 3])
def test_any_width_gives_the_same_bits(name, lanes, isa):
    x, y = any_floats(1000), any_floats(1000)
    narrow, wide = (run(name, isa, x, y, lanes=width) for width in (lanes, LANES))
    torch.testing.assert_close(narrow, wide, rtol=0, atol=0, equal_nan=True)
