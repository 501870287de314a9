"""Each target, as far as the hardware at hand allows: natively, emulated or simulated."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from functools import cache

import pytest
import torch

import bitlathe as bl
from bitlathe.bench.check import CASES, check
from bitlathe.dispatch import best_target, isa
from bitlathe.formats.routes import ROUTES
from bitlathe.formats.scheme import weight_format
from bitlathe.jit import host, self_check
from bitlathe.jit.compiler import Module
from bitlathe.jit.targets import TARGETS
from bitlathe.jit.targets.portable import HOST_ARCHITECTURE, PORTABLE
from bitlathe.kernels.cpu.linear import Linear
from bitlathe.kernels.cpu.products import Arithmetic, products_of
from bitlathe.kernels.expressions import Totals, load
from bitlathe.kernels.steps import Code
from bitlathe.kernels.tables.linear import settle_route
from support import THOROUGH, emulation

NATIVE = [name for name, target in TARGETS.items() if host.objection(target) is None]
FOREIGN = [name for name in TARGETS if name in emulation.PROCESSORS or name not in NATIVE]
WHOLE_SUITE = ("neon_bf16", "amx")  # one emulated and one simulated target
INTEGER_LINEAR_CASES = 3  # the suite's first; they reach each target's own tiles and dot products
on_x86 = pytest.mark.skipif(HOST_ARCHITECTURE != "x86_64", reason="needs an x86 processor")

# A target's fastest instruction, and what first appears on the rung above it.
INSTRUCTIONS = {
    "sse42": ("pmaddubsw", r"\tv[a-z]|ymm"),
    "avx2": ("vpmaddubsw.*ymm", r"vpdp|zmm|%k\d|mm(1[6-9]|[23]\d)"),
    "avx_vnni": (r"\{vex\}\s+vpdpbusd.*ymm", r"zmm|%k\d|mm(1[6-9]|[23]\d)"),
    "avx512": ("vpmaddubsw.*zmm", "vpdp|tmm"),
    "avx512_vnni": ("vpdpbusd.*zmm", "tmm"),
    "amx": ("tdpbsud", "tdpbf16"),
    "neon": ("smlal", "dot|mmla"),
    "neon_dot": ("sdot", "usdot|mmla"),
    "neon_i8mm": ("usmmla", r"\bz\d"),
}


@cache
def assembly(name, kind):
    """`kind` is the bits of integer activations, or "bf16"."""
    target = TARGETS[name]
    weights, route = {8: ("int4", "int8_grouped"), 16: ("int8", "int16")}.get(kind, (kind, kind))
    format, route = weight_format(bl.Scheme(weights)), ROUTES[route]
    product = next(each for each in products_of(target) if not each.objection(format, route))
    arithmetic = Arithmetic(format, route, product)
    kernel = Linear(arithmetic, torch.float32, load(Totals()), few_rows=False, is_encoded=True)
    return Code(name, kernel).module().assembly()


def inner_loop(text):
    """From the first to the last integer multiply of the basic block that has the most."""
    multiply = re.compile(r"\t(vpdp|v?pmadd(ubsw|wd)|smlal|u?sdot|usmmla)")
    block = max(re.split(r"\n\.?LBB", text), key=lambda block: len(multiply.findall(block)))
    first, *_, last = multiply.finditer(block)
    return block[first.start() : last.end()]


@pytest.mark.parametrize("name", NATIVE)
def test_the_short_suite_natively(name):
    assert [outcome for outcome in check(name) if not outcome.passed] == []


@pytest.mark.parametrize("name", FOREIGN)
def test_the_short_suite_emulated_or_simulated(name):
    emulated = name in emulation.PROCESSORS
    if emulated and (missing := emulation.missing_tools(TARGETS[name].architecture)):
        pytest.skip(f"emulation needs {' and '.join(missing)}")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    count = len(CASES) if THOROUGH or name in WHOLE_SUITE else INTEGER_LINEAR_CASES
    command = [sys.executable, "-m", "support.foreign", name, str(count)]
    lines = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    outcomes = [json.loads(line) for line in lines.splitlines()]
    assert len(outcomes) == count
    assert [outcome for outcome in outcomes if not outcome["passed"]] == []


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_a_build_has_its_instruction_and_none_higher(name):
    intended, higher = INSTRUCTIONS[name]
    assert re.search(intended, assembly(name, 8))
    assert not re.search(higher, assembly(name, 8))


@pytest.mark.parametrize("name", ["avx2", "avx_vnni", "avx512", "avx512_vnni", "neon_i8mm"])
@pytest.mark.parametrize("bits", [8, 16])
def test_the_inner_loop_spills_no_register(name, bits):
    spill = r"mm\d+, -?\d*\(%r[sb]p\)|\(%rsp\), %[xyz]mm|q\d+, \[sp"
    assert not re.search(spill, inner_loop(assembly(name, bits)))


@pytest.mark.parametrize(
    ("name", "instruction"),
    [("avx512_bf16", "vdpbf16ps.*zmm"), ("amx", "tdpbf16ps"), ("neon_bf16", "bfdot")],
)
def test_route_bf16_has_its_instruction(name, instruction):
    assert re.search(instruction, assembly(name, "bf16"))


@on_x86
def test_portable_code_is_plain_sse2():
    assert not re.search(r"\tv[a-z]|pshufb|pmov[sz]x|pmulld|call", assembly("portable", 16))


@on_x86
def test_only_listed_features_count(monkeypatch):
    monkeypatch.setattr(host, "processor_name", lambda: "sapphirerapids")
    monkeypatch.setattr(host, "features", lambda: TARGETS["avx2"].features - {"f16c"})
    assert best_target().name == "sse42"
    with pytest.raises(RuntimeError, match="lacks f16c"):
        Module.generate(TARGETS["avx2"], {"nothing": lambda v: None}).load()


def test_a_wrong_primitive_drops_to_the_next_rung(monkeypatch):
    def off_by_one(v, sums, a, b):
        return PORTABLE.primitives["dot2_int16"](v, sums, a, b) + 1

    faulty = PORTABLE.extended("faulty", (), {"dot2_int16": off_by_one})
    monkeypatch.setattr(isa, "TARGETS", {"faulty": faulty, "portable": PORTABLE})
    with pytest.warns(RuntimeWarning, match="will not use faulty: its dot2_int16 gave wrong"):
        assert best_target() is PORTABLE


@on_x86
def test_amx_waits_for_consent_and_permission(monkeypatch):
    amx = replace(TARGETS["amx"], permit=lambda: "Linux refused")
    monkeypatch.setattr(host, "features", lambda: amx.features)
    assert "BITLATHE_MAX_ISA=amx opts in" in isa.target_objection(amx)
    with bl.limit_isa("amx"):
        assert isa.target_objection(amx) == "Linux refused"


@pytest.mark.parametrize(
    ("name", "routes"),
    [
        ("portable", ("int16", "int16")),
        ("avx2", ("int16", "int8_grouped")),
        ("avx512_vnni", ("int8_grouped", "int8_grouped")),
        ("neon_dot", ("int8_grouped", "int8_grouped")),
    ],
)
def test_auto_suits_the_target(name, routes, monkeypatch):
    monkeypatch.setattr(host, "objection", lambda target: None)
    monkeypatch.setattr(self_check, "objection", lambda target: None)
    formats = [weight_format(bl.Scheme(weights)) for weights in ("int8", "int4")]
    with bl.limit_isa(name):
        assert tuple(settle_route("auto", format, "cpu").name for format in formats) == routes


def test_the_suite_notices_a_wrong_kernel(monkeypatch):
    linear = bl.ops.linear

    def wrong_when_generated(x, *rest):
        return linear(x, *rest) + torch.tensor(best_target() is not None)

    monkeypatch.setattr(bl.ops, "linear", wrong_when_generated)
    assert not next(check("portable")).passed
