import json
import sys

import pytest

from bitlathe.bench import suites
from bitlathe.bench.suites import linear, llm, startup

OURS = ["bitlathe int8", "bitlathe int4"]


@pytest.fixture(autouse=True)
def small_suites(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr(linear, "SHAPES", [(20, 64, 96)])
    monkeypatch.setattr(linear, "STREAMED_SHAPE", (256, 256))
    monkeypatch.setattr(linear, "STREAMED_BYTES", 1 << 20)
    monkeypatch.setattr(llm, "TOKENS", 64)
    monkeypatch.setattr(startup, "SCHEMES", ["int8"])


@pytest.fixture
def measure(cli):
    return lambda *arguments: json.loads(cli("bench", *arguments, "--patience", 0, "--json").stdout)


def test_linear(measure):
    found = measure("linear", "--threads", 1)
    assert found["machine"]["threads"] == 1
    many_rows, from_memory, _ = found["results"]
    baseline, *_, int8, int4 = many_rows["entries"]
    assert int8["ratio"] == pytest.approx(baseline["value"] / int8["value"])
    assert 0 < int8["figures"]["error"] < int4["figures"]["error"] < 0.1
    assert 1 > int8["figures"]["cosine"] > int4["figures"]["cosine"] > 0.99
    assert [entry["name"] for entry in from_memory["entries"]] == ["torch.sum", *OURS]


def test_llm(measure, llama):
    size, decode, prefill = measure("llm", "--model", llama)["results"]
    sizes = {entry["name"]: entry["value"] for entry in size["entries"]}
    assert sizes["bitlathe int4"] < sizes["bitlathe int8"] < sizes["torch f32"] / 3
    if "quantize_dynamic" not in size["skipped"]:  # torch has no engine for it on some processors
        assert sizes["bitlathe int8"] < sizes["quantize_dynamic"] < sizes["torch f32"]
    for speed in (decode, prefill):
        baseline, *_, int8, int4 = (entry["figures"]["kl"] for entry in speed["entries"])
        assert baseline == 0 < int8 < int4


def test_the_table_has_accuracy_and_says_why_a_peer_is_skipped(cli, bert):
    printed = cli("bench", "encoder", "--model", bert, "--patience", 0).stdout
    for expected in ("ratio", "error", *OURS, "onnxruntime is not installed"):
        assert expected in printed


def test_only_the_first_run_compiles(measure):
    (result,) = measure("startup")["results"]
    counts = {entry["name"]: entry["figures"]["compilations"] for entry in result["entries"]}
    assert counts.pop("empty cache") > 0
    assert counts == {"new shapes": 0, "second run": 0}


def test_a_suite_is_one_file(measure, tmp_path, monkeypatch):
    (tmp_path / "added.py").write_text(
        "from bitlathe.bench.results import Result\n"
        "def run(options): yield Result('nothing', 's', ())"
    )
    monkeypatch.setattr(suites, "__path__", [str(tmp_path)])
    assert [result["suite"] for result in measure()["results"]] == ["added"]


def test_refusals(refusal, bert):
    assert "did you mean 'linear'" in refusal("bench", "linear", "liner")
    assert "causal language model" in refusal("bench", "llm", "--model", bert, "--json")
