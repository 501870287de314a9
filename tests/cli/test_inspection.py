import json
import runpy

import pytest

import bitlathe as bl


def test_explain_counts_the_calls_of_each_pass(cli, quantized_llama):
    choices = json.loads(cli("explain", quantized_llama, "--json").stdout)["choices"]
    assert set(choices[0]) == {"pass", "calls", "op", "kernel", "target", "problem", "rejected"}
    for name in ("prefill", "decode"):
        assert sum(c["calls"] for c in choices if (c["pass"], c["op"]) == (name, "linear")) == 8


def test_explain_says_why_a_kernel_lost(cli, bert, monkeypatch):
    monkeypatch.setenv("BITLATHE_MAX_ISA", "reference")
    printed = cli("explain", bert, "--report").stdout
    assert "BITLATHE_MAX_ISA allows nothing above reference" in printed
    assert "word_embeddings" in printed


def test_info_says_why_a_target_is_not_usable(cli, monkeypatch, tmp_path):
    assert json.loads(cli("info", "--json").stdout)["targets"]["portable"]["usable"]
    monkeypatch.setenv("BITLATHE_MAX_ISA", "reference")
    monkeypatch.setenv("BITLATHE_CACHE_DIR", str(tmp_path / "[red]:smile:"))
    printed = cli("info").stdout
    assert "not usable: BITLATHE_MAX_ISA allows nothing above reference" in printed
    assert str(tmp_path / "[red]:smile:") in printed


def test_info_checks_every_usable_target(cli, monkeypatch):
    monkeypatch.setenv("BITLATHE_MAX_ISA", "portable")
    (outcomes,) = json.loads(cli("info", "--check", "--json").stdout)["checks"].values()
    assert outcomes
    assert all(outcome["passed"] for outcome in outcomes)
    assert "Check of portable" in cli("info", "--check").stdout


def test_a_bad_environment_variable_is_named(refusal, monkeypatch):
    monkeypatch.setenv("BITLATHE_MAX_ISA", "avx3")
    assert "BITLATHE_MAX_ISA 'avx3'" in refusal("info")


def test_the_package_runs_as_a_module(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["bitlathe", "--version"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("bitlathe", run_name="__main__")
    assert capsys.readouterr().out == f"bitlathe {bl.__version__}\n"
