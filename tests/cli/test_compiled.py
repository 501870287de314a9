import json
import sys

import pytest

import bitlathe as bl
from bitlathe.bench import peak, profile
from bitlathe.bench.suites import compiled, generation
from support.plans import thorough


def test_generate_compiles_when_asked_and_then_by_default(cli, quantized_llama, saving):
    arguments, results = ("generate", quantized_llama, "Hi", "-n", 6), []

    def runs_plans(*flags):
        choices = bl.explain(lambda: results.append(cli(*arguments, *flags)))
        return any(choice.kernel == "plan.native" for choice in choices)

    runs = [runs_plans(), runs_plans("--compile"), runs_plans(), runs_plans("--no-compile")]
    assert runs == [False, True, True, False] and len(saving) == 1
    assert ["Tracing the model" in x.stderr for x in results] == [False, True, False, False]
    assert len({result.stdout for result in results}) == 1


@thorough
@pytest.mark.parametrize(
    ("model", "works"),
    [("llama", ["compiling", "decode", "prefill"]), ("bert", ["1 x"])],
)
def test_the_compiled_suite(cli, request, monkeypatch, model, works):
    for peer in ("onnxruntime", "openvino", "llama_cpp"):
        monkeypatch.setitem(sys.modules, peer, None)
    monkeypatch.setattr(compiled, "SCHEMES", ["int8"])
    monkeypatch.setattr(compiled, "DECODED_TOKENS", 4)
    monkeypatch.setattr(compiled, "PROMPT_TOKENS", [9])
    folder = request.getfixturevalue(model)
    printed = cli("bench", "compiled", "--model", folder, "--patience", 0, "--json")
    assert "Tracing" in printed.stderr
    for result, work in zip(json.loads(printed.stdout)["results"], works, strict=True):
        assert work in result["work"]
        assert result["entries"][-1]["name"] == "bitlathe int8"
        assert result["entries"][-1]["value"] > 0


def test_a_profile_accounts_for_every_product(cli, bert, monkeypatch):
    for name, value in {"_PASSES": 2, "_STREAMED_BYTES": 1 << 16}.items():
        monkeypatch.setattr(peak, name, value)
    monkeypatch.setattr(profile, "_SECONDS", 0)
    found = json.loads(cli("explain", bert, "--profile", "--json").stdout)
    steps = found["profile"]["forward pass"]["steps"]
    layers = sum(step["operations"] for step in steps if step["kernel"].startswith("linear"))
    tokens, width, inner = 128, 64, 128
    assert layers == 2 * (tokens * (4 * width * width + 2 * width * inner) + width * width)
    assert sum(step["operations"] for step in steps) - layers == 4 * tokens * tokens * width
    for step in steps:
        rate = step["operations"] / step["seconds"]
        assert step["share_of_peak"] == pytest.approx(rate / found["peak"]["operations_per_second"])


@thorough
def test_the_generation_suite(cli, saved, make_llama, tokenizer, monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    for name, tokens in {"WRITTEN": 9, "COPIED": 8, "CONTEXT": 100}.items():
        monkeypatch.setattr(generation, name, tokens)
    folder = saved(make_llama(max_position_embeddings=256), tokenizer)
    printed = cli("bench", "generation", "--model", folder, "--patience", 0, "--json")
    story, *_, batches = results = json.loads(printed.stdout)["results"]
    assert [len(result["entries"]) for result in results] == [4, 2, 2, 4]
    assert "llama.cpp" in story["skipped"] and batches["entries"][-1]["name"] == "batch of 16"


@thorough
def test_the_train_suite(cli, llama):
    printed = cli("bench", "train", "--model", llama, "--patience", 0, "--json").stdout
    steps, memory, decode = (result["entries"] for result in json.loads(printed)["results"])
    assert all(entry["figures"]["loss_6"] < entry["figures"]["loss_1"] for entry in steps)
    assert memory[-1]["value"] < memory[0]["value"]
    base, unmerged, merged = (entry["figures"]["loss"] for entry in decode)
    assert abs(merged - unmerged) < 0.1 * (base - unmerged)
