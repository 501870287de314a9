from dataclasses import dataclass

import pytest
import torch

import bitlathe as bl
from bitlathe.dispatch import Candidate, OneOf, Table, best_target
from bitlathe.jit import host
from bitlathe.jit.targets import TARGETS


@dataclass(frozen=True)
class Paint:
    colour: str
    coats: int

    def __str__(self):
        return f"{self.coats} of {self.colour}"


def table():
    return Table(
        "paint",
        [
            Candidate("spray", lambda p: "sprayed", [OneOf("coats", (1,))], TARGETS["portable"]),
            Candidate("brush", lambda p: "brushed", [OneOf("colour", ("red", "green", "blue"))]),
        ],
        alternatives={"colour": ("red", "pink"), "coats": (1, 3)},
    )


@pytest.fixture
def layer():
    weight = bl.QWeight.from_float(torch.randn(32, 64))
    return lambda rows=1: bl.ops.linear(torch.randn(rows, 64), weight)


def test_the_first_candidate_without_an_objection_wins():
    choice, kernel = table().choose(Paint("red", 2))
    assert (kernel, choice.kernel, choice.target) == ("brushed", "brush", "reference")
    assert choice.rejected == {"spray": "coats is 2; needs 1"}


def test_a_refusal_names_the_cause_and_the_nearest_that_work():
    with pytest.raises(bl.UnsupportedError) as refusal:
        table().choose(Paint("pink", 2))
    assert str(refusal.value) == (
        "paint has no kernel for 2 of pink: colour is pink; needs red, green or blue. "
        "The nearest that work: 2 of red; 1 of pink"
    )


def test_explain_gives_one_choice_for_each_call(layer):
    explanation = bl.explain(lambda: [layer(), layer(), layer(rows=50)])
    assert [(each.op, each.target) for each in explanation] == [("linear", best_target().name)] * 3
    one, _, many = explanation
    assert "decode each weight only once" in many.rejected[one.kernel]
    assert "2 x linear: 1 row of float32 x int8 in groups of 256" in str(explanation)
    assert str(bl.explain(lambda: None)) == "no bitlathe operator ran"


def test_a_limit_holds_inside_its_block_only(layer):
    before = bl.explain(layer)[0]
    with bl.limit_isa("portable"):
        assert bl.explain(layer)[0].target == "portable"
        with bl.limit_isa("reference"):
            (choice,) = bl.explain(layer)
    assert choice.target == "reference"
    assert choice.rejected[before.kernel] == "limit_isa allows nothing above reference"
    assert str(choice).count("limit_isa allows") == 1
    assert bl.explain(layer)[0] == before


def test_a_limit_never_raises_the_processor(layer):
    for name, limit in TARGETS.items():
        with bl.limit_isa(name):
            chosen = TARGETS[bl.explain(layer)[0].target]
        assert host.objection(chosen) is None
        assert limit.includes(chosen)


def test_the_environment_sets_a_ceiling(layer, monkeypatch):
    best = best_target().name
    monkeypatch.setenv("BITLATHE_MAX_ISA", "portable")
    with bl.limit_isa(best):
        assert bl.explain(layer)[0].target == "portable"


def test_unknown_limits_list_the_valid_ones(layer, monkeypatch):
    with pytest.raises(ValueError, match="did you mean 'avx2'.*portable"), bl.limit_isa("AVX2"):
        pass
    monkeypatch.setenv("BITLATHE_MAX_ISA", "mmx")
    with pytest.raises(ValueError, match="BITLATHE_MAX_ISA 'mmx'.*sse42.*reference"):
        layer()


def test_verbose_announces_each_choice_once(monkeypatch, capsys):
    monkeypatch.setenv("BITLATHE_VERBOSE", "1")
    paint = table()
    paint.choose(Paint("red", 2))
    paint.choose(Paint("red", 2))
    assert capsys.readouterr().err == (
        "bitlathe: paint: 2 of red\n  runs brush on reference\n  not spray: coats is 2; needs 1\n"
    )
