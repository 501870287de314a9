"""`bitlathe quantize` against quantizing in memory, and its life on disk."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from typer.testing import CliRunner

import bitlathe as bl
from bitlathe.cli import app
from bitlathe.integrations.jobs import Job
from bitlathe.integrations.workers import Workers
from bitlathe.models.checkpoints import streaming, tensor_files, unfinished
from bitlathe.models.checkpoints.deferred import Deferred, defer
from bitlathe.models.recipe import Recipe
from support.tiny_llama import byte_tokenizer
from tiny_models import TOKENS, causal_model, mlp


def quantize(source, folder, *options):
    arguments = ["quantize", source, "-o", folder, "--no-compare", *options]
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def tensors_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key in ours:
        assert ours[key].dtype == theirs[key].dtype, key
        assert torch.equal(ours[key], theirs[key]), key


@pytest.fixture
def small_blocks(monkeypatch):
    """Tiny weights are then cut as large ones are, at rows that divide nothing."""
    monkeypatch.setattr("bitlathe.fit.groups._CHUNK", 64 * 7)
    monkeypatch.setattr("bitlathe.models.checkpoints.streaming.BLOCK", 2000)
    monkeypatch.setattr("bitlathe.models.checkpoints.deferred.BLOCK", 2000)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    causal_model(num_hidden_layers=2).bfloat16().save_pretrained(folder, max_shard_size="40KB")
    return folder


def from_config(kind, auto, **sizes):
    return auto.from_config(transformers.AutoConfig.for_model(kind, **sizes))


def bert():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    auto = transformers.AutoModelForMaskedLM
    return from_config("bert", auto, vocab_size=99, num_hidden_layers=1, **sizes)


def t5():
    auto = transformers.AutoModelForSeq2SeqLM
    return from_config("t5", auto, vocab_size=99, d_model=64, d_ff=96, num_layers=1, num_heads=1)


def wav2vec2():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    front = {"conv_dim": [32], "conv_stride": [2], "conv_kernel": [4], "num_conv_pos_embeddings": 4}
    return from_config("wav2vec2", transformers.AutoModel, num_hidden_layers=1, **sizes, **front)


def unet():
    return pytest.importorskip("diffusers").UNet2DModel(
        block_out_channels=(32,),
        down_block_types=("AttnDownBlock2D",),
        up_block_types=("AttnUpBlock2D",),
        layers_per_block=1,
    )


MODELS = {
    "tied head": lambda: causal_model(tie_word_embeddings=True),
    "transposed weights": lambda: causal_model("gpt2"),
    "merged experts": lambda: causal_model("mixtral", num_local_experts=3),
    "written while loading": lambda: causal_model("mamba"),
    "tied bias": bert,
    "three tied names": t5,
    "weight norm": wav2vec2,
    "diffusers": unet,
}


@pytest.mark.parametrize(
    ("name", "scheme"), [*((name, "int4") for name in MODELS), ("merged experts", "int8")]
)
def test_it_writes_what_quantizing_in_memory_does(name, scheme, small_blocks, tmp_path):
    source, out, expected = (tmp_path / part for part in ("source", "out", "expected"))
    model = MODELS[name]().bfloat16()
    model.save_pretrained(source, max_shard_size="60KB")
    result = quantize(source, out, "--scheme", scheme)
    assert result.exit_code == 0, result.output

    options = {"torch_dtype" if name == "diffusers" else "dtype": torch.float32}
    bl.save(bl.quantize(type(model).from_pretrained(source, **options), scheme), expected)
    assert_same(tensors_in(out), tensors_in(expected))
    assert (out / "config.json").read_text() == (expected / "config.json").read_text()
    assert type(bl.load(out)) is type(model)
    assert not list(out.glob(".*"))


@pytest.mark.parametrize("head_differs", [False, True])
@pytest.mark.parametrize("pickled", [False, True])
def test_old_files_with_other_names_and_both_tied_weights(tmp_path, head_differs, pickled):
    model = causal_model("gpt2")
    model.save_pretrained(source := tmp_path / "source")
    state = {k.removeprefix("transformer."): v.clone() for k, v in model.state_dict().items()}
    state["lm_head.weight"][-1, -1] += head_differs
    (source / "model.safetensors").unlink()
    if pickled:
        torch.save(state, source / "pytorch_model.bin")
    else:
        save_file(state, source / "model.safetensors")
    assert quantize(source, tmp_path / "out").exit_code == 0
    bl.save(bl.quantize(type(model).from_pretrained(source)), tmp_path / "expected")
    assert_same(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "expected"))
    assert ("lm_head.weight" in tensors_in(tmp_path / "out")) == head_differs


@pytest.mark.parametrize(
    "scheme",
    [
        bl.Scheme("int8", group_size="tensor"),
        bl.Scheme("int3", group_size=24, hadamard=True),
        bl.Scheme("uint4", codebook=True, svd_rank=2),
    ],
    ids=["one scale", "rotated", "extras"],
)
def test_other_schemes_give_the_same_bytes(scheme, small_blocks, tmp_path):
    assert_streams_the_same_bytes(nn.Linear(64, 100, bias=False), scheme, tmp_path)


@pytest.mark.parametrize(("rows", "rank"), [(slice(None), 1), (slice(290, 292), 4)])
def test_rows_that_plain_int8_keeps_apart_give_the_same_bytes(rows, rank, small_blocks, tmp_path):
    layer = nn.Linear(64, 300, bias=False)
    layer.weight.data[rows] += torch.randn(64) / 3
    assert f"rank {rank}" in repr(bl.quantize(layer))
    assert_streams_the_same_bytes(layer, bl.Scheme(), tmp_path)


def assert_streams_the_same_bytes(layer, scheme, tmp_path):
    model = nn.Sequential(layer)
    save_file(model.state_dict(), tmp_path / "weights")
    expected = bl.quantize(model[0], scheme).state_dict()["weight"]
    model[0].weight = nn.Parameter(defer(tensor_files.stored_in(tmp_path / "weights")["0.weight"]))
    pending = streaming.quantize_later(model, Recipe(scheme))["0.weight"]
    assert torch.equal(torch.cat(list(pending.chunks())), expected)
    assert pending.shape == expected.shape


def test_no_weight_is_read_before_its_shard_or_in_one_piece(small_blocks, tmp_path, monkeypatch):
    causal_model("mixtral", num_local_experts=8).save_pretrained(tmp_path / "source")
    fitted, fit, read, mapped = [], streaming.fit_weight, [], tensor_files.Stored.mapped

    def watched_fit(part, *arguments, **options):
        fitted.append((part.numel(), len(read)))
        return fit(part, *arguments, **options)

    def watched_read(stored):
        read.extend([stored] * (len(stored.shape) > 1))
        return mapped(stored)

    monkeypatch.setattr(streaming, "fit_weight", watched_fit)
    monkeypatch.setattr(tensor_files.Stored, "mapped", watched_read)
    assert quantize(tmp_path / "source", tmp_path / "plain", "--no-hadamard").exit_code == 0
    assert fitted[0][1] <= 2  # the first weight, and the router, which stays float
    # Plain int8 first looks at every matrix's columns, a block at a time.
    assert quantize(tmp_path / "source", tmp_path / "out").exit_code == 0
    assert max(size for size, _ in fitted) < 2 * (2 * 96 * 64)  # of eight experts


@pytest.mark.parametrize("scheme", ["int4", "int8"])
def test_calibration_holds_one_block_of_float_weights(scheme, tmp_path, monkeypatch):
    model, source = causal_model(num_hidden_layers=3, vocab_size=257), tmp_path / "source"
    model.save_pretrained(source)
    byte_tokenizer().save_pretrained(source)
    (text := tmp_path / "a.txt").write_text("Blocks take turns. " * 4)
    held, batches, real_quantize = [], [], bl.quantize

    def watched(model, *arguments, progress, **options):
        def note(*done):
            floats = (x for x in model.model.layers.parameters() if x.dim() > 1)
            held.append(sum(not isinstance(x, Deferred) for x in floats))
            progress(*done)

        batches.extend(options["calibration"])
        return real_quantize(model, *arguments, progress=note, **options)

    monkeypatch.setattr(bl, "quantize", watched)
    options = "--scheme", scheme, "--layer", "*.1.*.v_proj=float", "--calibration", text
    result = quantize(source, tmp_path / "out", *options)
    assert result.exit_code == 0, result.output
    assert max(held) == 7
    assert "10 of 22 weights done" in result.stderr
    real_quantize(model, scheme, layers={"*.1.*.v_proj": None}, calibration=batches)
    bl.save(model, tmp_path / "expected")
    assert_same(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "expected"))


def interrupt(monkeypatch, source, folder, after, error=KeyboardInterrupt):
    write, written = unfinished.write_tensors, []

    def write_some(path, tensors):
        write(path, tensors)
        written.append(path)
        if len(written) > after:
            raise error

    with monkeypatch.context() as patch:
        patch.setattr(unfinished, "write_tensors", write_some)
        assert quantize(source, folder).exit_code != 0


def stamps(folder):
    files = folder.glob("*.safetensors")
    return {file.name: (file.stat().st_ino, file.stat().st_mtime_ns) for file in files}


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError("No space left on device")])
def test_a_stopped_run_is_resumed(sharded, tmp_path, monkeypatch, error):
    interrupt(monkeypatch, sharded, out := tmp_path / "out", after=3, error=error)
    finished = stamps(out)
    assert len(finished) == 3
    assert not list(out.glob("*.json"))
    with pytest.raises(ValueError, match="unfinished"):
        bl.load(out)

    damaged = out / min(finished)
    os.truncate(damaged, 100)
    del finished[damaged.name]
    result = quantize(sharded, out)
    assert f"2 of {len(stamps(out))} shards" in result.stderr
    assert finished.items() < stamps(out).items()
    quantize(sharded, tmp_path / "whole")
    assert_same(tensors_in(out), tensors_in(tmp_path / "whole"))
    assert sorted(os.listdir(out)) == sorted(os.listdir(tmp_path / "whole"))  # noqa: PTH208
    assert bl.load(out)(TOKENS).logits.isfinite().all()
    assert "not empty" in quantize(sharded, out).stderr


def test_progress_moves_within_a_shard(tmp_path):
    heard = []
    job = Job(mlp(), Recipe(bl.Scheme()), config={}, files=[])
    job.run(tmp_path, Workers(), lambda done, total: heard.append(done / total))
    assert heard == sorted(heard)
    assert heard[0] == 0 < heard[-2] < heard[-1] == 1


def test_ctrl_c_before_the_first_shard_leaves_nothing(sharded, tmp_path, monkeypatch):
    interrupt(monkeypatch, sharded, tmp_path / "out", after=0)
    assert not any(tmp_path.iterdir())


def test_an_unfinished_folder_is_neither_saved_into_nor_taken_for_a_model(tmp_path):
    unfinished.Unfinished(tmp_path).begin({})  # as a kill before the first shard leaves it
    with pytest.raises(FileExistsError, match="unfinished"):
        bl.save(nn.Linear(4, 4), tmp_path)
    assert "unfinished" in CliRunner().invoke(app, ["generate", str(tmp_path), "Hi"]).stderr


def test_another_job_is_not_resumed(sharded, tmp_path, monkeypatch):
    source = shutil.copytree(sharded, tmp_path / "source")
    interrupt(monkeypatch, source, out := tmp_path / "out", after=2)
    before = stamps(out)
    for options in (["-s", "int4"], ["--dtype", "bfloat16"], ["--layer", "lm_head=float"]):
        assert "other options" in quantize(source, out, *options).stderr
    file = max(source.glob("*.safetensors"))
    save_file({key: -value for key, value in load_file(file).items()}, file)
    assert "changed weight files" in quantize(source, out).stderr
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    assert "another source model" in quantize(source, out).stderr
    assert stamps(out) == before


def test_a_shard_that_vanishes_keeps_the_folder_unfinished(sharded, tmp_path, monkeypatch):
    write = unfinished.write_tensors

    def write_and_remove_the_first(path, tensors):
        write(path, tensors)
        for first in tmp_path.glob("model-00001-*"):
            first.unlink()

    monkeypatch.setattr(unfinished, "write_tensors", write_and_remove_the_first)
    assert "was changed or removed" in quantize(sharded, tmp_path).stderr
    assert not list(tmp_path.glob("*.json"))


def test_a_full_disk_is_found_before_any_work(sharded, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000))
    monkeypatch.delattr(streaming, "fit_weight")
    result = quantize(sharded, tmp_path / "out")
    assert result.exit_code == 1
    assert "not enough disk space" in result.stderr
    assert not any(tmp_path.iterdir())


def test_a_bad_weight_in_a_late_shard_leaves_nothing(tmp_path):
    model = causal_model()
    model.lm_head.weight.data[-1, -1] = torch.inf
    model.save_pretrained(tmp_path / "source", max_shard_size="60KB")
    assert "cannot quantize lm_head" in quantize(tmp_path / "source", tmp_path / "out").stderr
    assert not (tmp_path / "out").exists()


def test_a_model_too_large_to_compare_is_still_saved(sharded, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda _: 100)
    result = CliRunner().invoke(app, ["quantize", str(sharded), "-o", str(tmp_path)])
    assert "only sizes are compared: the two models need" in result.stderr
    assert Path(tmp_path, "config.json").is_file()
