"""Calibration, budgets, refinements and plots on the command line."""

import json
import sys

import pytest

import bitlathe as bl
from bitlathe.bench.suites import formats, schemes
from bitlathe.bench.text import read_documents

TEXT = "the caf\u00e9 [red]is[/red] open. " * 12
CHAT = [{"role": "user", "content": "hello"}]


@pytest.fixture(autouse=True)
def _compile_nothing():
    with bl.limit_isa("reference"):
        yield


@pytest.fixture
def file(tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
        return tmp_path / name

    return write


def test_each_source_of_calibration_lowers_the_divergence(cli, llama, file):
    def kl(*options):
        common = "compare", llama, "-s", "int3", "--text", file("scored.txt", TEXT), "--json"
        return json.loads(cli(*common, *options).stdout)["quantized"]["kl"]

    plain, from_text = kl(), kl("--calibration", file("a.txt", TEXT))
    assert from_text < 0.5 * plain
    assert from_text == kl("--calibration", file("a.jsonl", json.dumps({"text": TEXT.strip()})))
    assert kl("--self-calibrate", "--calibration-tokens", 128) not in (plain, from_text)


def test_json_lines_hold_strings_objects_or_chats(file):
    lines = "one", {"text": "two", "id": 2}, {"messages": CHAT}, {"text": " "}
    path = file("a.jsonl", "\n\n".join(map(json.dumps, lines)))
    assert read_documents(path, 100) == ["one", "two", CHAT]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_read_item_by_item(file, indent):
    items = ["one", {"text": None}, {"prompt": "hello", "messages": CHAT}, CHAT]
    assert read_documents(file("a.json", json.dumps(items, indent=indent)), 99) == [
        "one",
        CHAT,
        CHAT,
    ]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.txt", " \n", "holds no text"),
        ("a.txt", "h\0i\0", "not UTF-8"),
        ("a.json", '\n["one", 2]', "item 2 on line 2"),
        ("a.jsonl", "", "holds no text"),
        ("a.jsonl", '"fine"\n{broken', "line 2"),
        ("a.jsonl", '{"body": "words"}', "one of the keys text"),
    ],
)
def test_an_unusable_calibration_file(refusal, llama, file, tmp_path, name, text, cause):
    assert cause in refusal(
        "quantize", llama, "-o", tmp_path / "out", "--calibration", file(name, text)
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--budget", "1kB"], "does not fit"),
        (["--budget", "small"], "80MB"),
        (["--static"], "--calibration"),
        (["-s", "fp8", "--codebook"], "codebook"),
        (["--self-calibrate"], "causal language model"),
    ],
)
def test_impossible_requests(refusal, bert, tmp_path, options, cause):
    assert cause in refusal("quantize", bert, "-o", tmp_path / "out", *options)
    assert not (tmp_path / "out").exists()


def test_a_budget_bounds_the_saved_weights(cli, llama, tmp_path):
    cli("quantize", llama, "-o", tmp_path, "--budget", "60kB", "--no-compare")
    assert 50_000 < (tmp_path / "model.safetensors").stat().st_size <= 60_000


def test_refinements_reach_the_checkpoint_of_a_calibrated_encoder(cli, bert, file, tmp_path):
    options = "-s", "uint4", "--svd-rank", 4, "--hadamard", "--codebook", "--static", "--no-compare"
    cli("quantize", bert, "-o", tmp_path / "out", *options, "--calibration", file("a.txt", TEXT))
    wanted = bl.Scheme("uint4", svd_rank=4, hadamard=True, codebook=True, static=True)
    assert bl.report(bl.load(tmp_path / "out"))[-1].scheme == wanted


def test_a_plot_names_the_layers(cli, refusal, llama, quantized_llama, tmp_path):
    cli("compare", llama, quantized_llama, "--tokens", 20, "--plot", tmp_path / "errors.svg")
    assert "model.layers.0.mlp.down_proj" in (tmp_path / "errors.svg").read_text()
    assert ".png" in refusal("compare", llama, "--plot", tmp_path / "errors.txt")


def test_the_suites(cli, llama, monkeypatch):
    monkeypatch.setattr(formats, "STREAMED_SHAPE", (32, 64))
    monkeypatch.setattr(formats, "STREAMED_BYTES", 1 << 13)
    monkeypatch.setattr(formats, "BATCHED_SHAPE", (8, 64, 32))
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    for name, value in {"CALIBRATION_TOKENS": 64, "CALIBRATED": ()}.items():
        monkeypatch.setattr(schemes, name, value)
    printed = cli("bench", "formats", "schemes", "--model", llama, "--patience", 0, "--json").stdout
    one_row, _, sizes = (
        {entry["name"]: entry["figures"] for entry in result["entries"]}
        for result in json.loads(printed)["results"]
    )
    assert one_row["int2"]["error"] > one_row["fp6"]["error"] > one_row["int8"]["error"] > 0
    assert sizes["bitlathe: int3"]["kl"] > sizes["bitlathe: int8"]["kl"] > 0
