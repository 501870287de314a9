import json
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from safetensors.torch import load_file, save_file

import bitlathe as bl
from bitlathe.integrations import hub, pretrained
from bitlathe.integrations.side_files import SideFiles
from bitlathe.integrations.source import Source
from bitlathe.models.checkpoints import folders
from support.tiny_whisper import whisper_model

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def test_the_folder_loads_as_the_library_would_have_quantized_it(quantized_llama, make_llama):
    ids = torch.arange(9)[None]
    expected = bl.quantize(make_llama().eval())(ids).logits
    assert torch.equal(bl.load(quantized_llama)(ids).logits, expected)
    assert transformers.AutoTokenizer.from_pretrained(quantized_llama).chat_template


def test_it_ends_with_a_table_that_fits_80_columns(cli, llama, tmp_path):
    result = cli("quantize", llama, "-o", tmp_path / "[bold]out", "--tokens", 64)
    for label in ("size", "decode", "prefill", "KL", "perplexity", "top-1"):
        assert label in result.stdout
    *table, last = result.stdout.splitlines()
    assert max(map(len, table)) <= 80
    assert last.startswith(f"Wrote {tmp_path}/[bold]out")


def test_no_compare_prints_only_sizes(cli, llama, tmp_path):
    result = cli("quantize", llama, "-o", tmp_path, "--no-compare", "--json")
    assert json.loads(result.stdout)["quantized"] == {"bytes": bl.report(bl.load(tmp_path)).nbytes}


def test_options_reach_the_layers(cli, llama, tmp_path):
    options = [
        "--scheme",
        "int4",
        "--matmul",
        "int8",
        "--group-size",
        "64",
        "--dtype",
        "bfloat16",
        "--no-compare",
    ]
    layers = ["--layer", "*.down_proj=int8", "--layer", "*.q_proj=float"]
    cli("quantize", llama, "-o", tmp_path, *options, *layers)
    model = bl.load(tmp_path)
    schemes = {row.name.split(".")[-1]: row.scheme for row in bl.report(model)}
    assert schemes["up_proj"] == bl.Scheme("int4", matmul="int8", group_size=64)
    assert schemes["down_proj"] == bl.Scheme("int8", matmul="int8")
    assert schemes["q_proj"] is None
    assert model.dtype == torch.bfloat16


def t5():
    config = transformers.T5Config(vocab_size=257, d_model=64, d_ff=128, num_layers=1, num_heads=1)
    return transformers.T5ForConditionalGeneration(config)


def vit():
    config = transformers.ViTConfig(image_size=32, num_labels=10, **SIZES)
    return transformers.ViTForImageClassification(config)


def whisper():
    return whisper_model(d_model=64, max_source_positions=20, max_target_positions=16)


def unet():
    diffusers = pytest.importorskip("diffusers")
    return diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(64,),
        down_block_types=("AttnDownBlock2D",),
        up_block_types=("AttnUpBlock2D",),
        layers_per_block=1,
    )


@pytest.mark.parametrize(
    ("make", "sample"),
    [(t5, "decoder_input_ids"), (vit, "1x3x32x32"), (whisper, "1x80x40"), (unet, "timestep")],
)
def test_other_kinds_of_model(cli, saved, tmp_path, make, sample):
    torch.manual_seed(0)
    model = make()
    found = json.loads(cli("quantize", saved(model), "-o", tmp_path, "--json").stdout)
    assert sample in found["sample"]
    assert found["quantized"]["bytes"] < found["float"]["bytes"]
    assert 0 < found["quantized"]["error"] < 0.1
    assert 0.99 < found["quantized"]["cosine"] < 1  # which no table shows, but scripts may read
    assert type(bl.load(tmp_path)) is type(model)


def test_a_sentence_model_keeps_its_pooling(cli, bert, tmp_path):
    source = shutil.copytree(bert, tmp_path / "in")
    (source / "modules.json").write_text('[{"path": ""}, {"path": "1_Pooling"}]')
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    cli("quantize", source, "-o", tmp_path / "out", "--no-compare")
    for name in ("modules.json", "1_Pooling/config.json"):
        assert (tmp_path / "out" / name).read_text() == (source / name).read_text()


def test_commands_need_no_sentence_transformers_for_its_checkpoints(bert, tmp_path):
    bl.save(bl.quantize(transformers.BertModel.from_pretrained(bert)), tmp_path)
    folders.add_to_config(tmp_path, wrapper="sentence_transformers")
    assert type(pretrained.load(Source.find(str(tmp_path))).model) is transformers.BertModel


def test_every_side_file_and_tensor_is_kept_or_named(cli, llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "in")
    (source / "onnx").mkdir()
    for name in ("LICENSE", "README.md", "onnx/model.onnx", "tf_model.h5", ".gitattributes"):
        (source / name).write_text(name)
    tensors = load_file(source / "model.safetensors") | {"value_head.weight": torch.ones(1, 64)}
    save_file({k: v.clone() for k, v in tensors.items()}, source / "model.safetensors")
    notes = cli("quantize", source, "-o", tmp_path / "out", "--no-compare").stderr
    assert "left out: value_head.weight" in notes
    assert "onnx/, tf_model.h5" in notes
    left = {path.name for path in source.iterdir() if not (tmp_path / "out" / path.name).exists()}
    assert left == {"onnx", "tf_model.h5", ".gitattributes"}
    assert (tmp_path / "out/LICENSE").read_text() == "LICENSE"


def test_tensors_that_transformers_drops_in_silence_are_named(cli, saved, tmp_path):
    source = saved(t5())
    key = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
    tensors = load_file(source / "model.safetensors") | {key: torch.ones(32, 1)}
    save_file({k: v.clone() for k, v in tensors.items()}, source / "model.safetensors")
    assert key in cli("quantize", source, "-o", tmp_path, "--no-compare").stderr


def test_a_model_of_timm_keeps_its_classifier(cli, tmp_path):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet")
    (tmp_path / "in").mkdir()
    save_file(model.state_dict(), tmp_path / "in/model.safetensors")
    config = {"architecture": "test_resnet", "num_classes": 1000}
    config["pretrained_cfg"] = model.pretrained_cfg
    (tmp_path / "in/config.json").write_text(json.dumps(config))
    cli("quantize", tmp_path / "in", "-o", tmp_path / "out", "--no-compare")
    assert bl.load(tmp_path / "out")(torch.ones(1, 3, 32, 32)).logits.shape == (1, 1000)


def test_a_failed_request_is_not_taken_for_a_missing_file(tmp_path, monkeypatch):
    def failing_with(error):
        def download(*_):
            raise error("")

        monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
        return SideFiles(Source("somebody/model", {}))

    monkeypatch.setattr(hub, "files_of", lambda _: None)
    with pytest.warns(UserWarning, match="could not be listed.*modules.json"):
        failing_with(LocalEntryNotFoundError).save_pretrained(tmp_path)
    monkeypatch.setattr(hub, "is_offline", lambda: False)
    with pytest.raises(ConnectionError, match="modules.json of somebody/model"):
        failing_with(LocalEntryNotFoundError).save_pretrained(tmp_path)
    assert failing_with(EntryNotFoundError).source.file("modules.json") is None

    def behind_a_mirror(message):
        error = LocalEntryNotFoundError(message)
        error.__cause__ = OSError()
        error.__cause__.response = SimpleNamespace(status_code=404)
        return error

    assert failing_with(behind_a_mirror).source.file("modules.json") is None


def test_a_model_that_cannot_be_tried_is_still_saved(cli, bert, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.BertModel, "main_input_name", "past_values")
    result = cli("quantize", bert, "-o", tmp_path)
    assert "only sizes are compared: there is no sample for the input" in result.stderr
    assert isinstance(bl.load(tmp_path), transformers.BertModel)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--scheme", "itn8"], "did you mean 'int8'"),
        (["--scheme", "[/red]"], "'[/red]'"),
        (["--matmul", "fast"], "route 'fast'"),
        (["--group-size", "0"], "group_size must be"),
        (["--group-size", "big"], "not 'big'"),
        (["--layer", "lm_head"], "PATTERN=SCHEME"),
        (["--layer", "lm_head=int99"], "'int99'"),
        (["--layer", "a=int8", "--layer", "a=int4"], "twice"),
        (["--dtype", "int8"], "unknown dtype"),
        (["--text", "absent.txt"], "absent.txt: No such file"),
    ],
)
def test_bad_options_are_refused_before_loading(
    refusal, llama, tmp_path, monkeypatch, options, cause
):
    monkeypatch.delattr(pretrained, "load")
    assert cause in refusal("quantize", llama, "-o", tmp_path / "out", *options)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("target", [".", "notes.txt", "notes.txt/out"])
def test_an_occupied_output_is_refused_before_loading(
    refusal, llama, tmp_path, monkeypatch, target
):
    monkeypatch.delattr(pretrained, "load")
    (tmp_path / "notes.txt").write_text("mine")
    assert str(tmp_path) in refusal("quantize", llama, "-o", tmp_path / target)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("./absent", "no folder absent"),
        ("nobody/absent", "nobody/absent is not a folder"),
        ("two words", "not a valid hub name"),
        (".", "no config.json"),
    ],
)
def test_a_missing_model(refusal, tmp_path, monkeypatch, model, cause):
    monkeypatch.chdir(tmp_path)
    assert cause in refusal("quantize", model, "-o", "out")
    assert not any(tmp_path.iterdir())


def test_nan_in_a_weight(refusal, saved, make_llama, tmp_path):
    model = make_llama()
    model.model.layers[0].mlp.up_proj.weight.data[3, 5] = torch.nan
    message = refusal("quantize", saved(model), "-o", tmp_path / "out")
    assert "up_proj" in message
    assert "NaN" in message
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("file", "edit", "cause"),
    [
        ("model.safetensors", lambda data: data[:5000], "damaged"),
        ("config.json", lambda data: data[:50], "not valid JSON"),
        ("config.json", lambda data: data.replace(b": 128", b": 96"), "config.json asks for"),
    ],
)
def test_a_model_that_does_not_load(refusal, llama, tmp_path, file, edit, cause):
    source = shutil.copytree(llama, tmp_path / "in")
    (source / file).write_bytes(edit((source / file).read_bytes()))
    assert cause in refusal("quantize", source, "-o", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_quantized_model_is_not_quantized_again(refusal, quantized_llama, tmp_path):
    assert "already quantized" in refusal("quantize", quantized_llama, "-o", tmp_path)


def test_a_missing_extra_gets_an_install_command(refusal, llama, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    message = refusal("quantize", llama, "-o", tmp_path)
    assert "pip install" in message
    assert "[hf]" in message


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
print("chatter")
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_model_with_its_own_code(cli, refusal, llama, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", tmp_path / "cache")
    monkeypatch.syspath_prepend(tmp_path / "cache")
    source, out = shutil.copytree(llama, tmp_path / "in"), tmp_path / "out"
    (source / "own.py").write_text(OWN_CODE)
    config = json.loads((source / "config.json").read_text()) | {
        "model_type": "own",
        "architectures": ["OwnModel"],
        "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"},
    }
    (source / "config.json").write_text(json.dumps(config))
    assert "--trust-remote-code" in refusal("quantize", source, "-o", out)
    result = cli("quantize", source, "-o", out, "--trust-remote-code", "--json", "--tokens", 32)
    assert json.loads(result.stdout)["quantized"]["kl"] > 0
    assert "--trust-remote-code" in refusal("generate", out, "Hi")
    assert "2 tokens" in cli("generate", out, "Hi", "-n", 2, "--trust-remote-code").stderr
