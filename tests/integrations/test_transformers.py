import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import bitlathe as bl
from bitlathe.integrations import loading
from bitlathe.models.checkpoints.tensor_files import sort_metadata
from tiny_models import TOKENS, causal_model, error, formats, operators, same_state

KINDS = ["llama", "gpt2", "mixtral"]


@pytest.fixture
def folder(tmp_path):
    bl.save(bl.quantize(causal_model(tie_word_embeddings=True)), tmp_path)
    return tmp_path


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, change):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def test_a_tied_head_is_one_table_everywhere(folder):
    model = bl.load(folder)
    model.tie_weights()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert type(model.lm_head) is bl.nn.Linear
    assert "lm_head.weight" not in load_file(folder / "model.safetensors")


@pytest.mark.parametrize("kind", KINDS)
def test_every_way_in_and_out_gives_the_same_bytes(kind, tmp_path):
    model = causal_model(kind)
    expected = model(TOKENS).logits
    model.save_pretrained(tmp_path / "float")
    options = {"scheme": "int4", "layers": {"*.down_proj" if kind != "gpt2" else "*.c_fc": "int8"}}
    bl.quantize(model, **options)
    assert error(model(TOKENS).logits, expected) < 0.2
    assert "dequantize" not in operators(model, TOKENS)

    config = bl.BitlatheConfig(**options)
    streamed = AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=config)
    model.save_pretrained(tmp_path / "whole")
    streamed.save_pretrained(tmp_path / "sharded", max_shard_size="10KB")
    bl.save(streamed, tmp_path / "ours")
    shutil.copytree(tmp_path / "whole", tmp_path / "sorted")
    sort_metadata(tmp_path / "sorted/model.safetensors")
    files = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("sorted", "ours")]
    assert files[0] == files[1]
    for other in (
        streamed,
        AutoModelForCausalLM.from_pretrained(tmp_path / "ours"),
        bl.load(tmp_path / "sharded"),
        bl.load(tmp_path / "sharded", model=causal_model(kind)),
        pickle.loads(pickle.dumps(streamed)),
    ):
        assert same_state(other, model)
        assert torch.equal(other(TOKENS).logits, model(TOKENS).logits)
        assert other.config.quantization_config == config


def test_loading_never_holds_the_float_model(tmp_path, monkeypatch):
    causal_model().save_pretrained(tmp_path)
    convert, floats = loading.Loading.convert, []

    def watched(self, *arguments):
        weights = [p for p in self._model.parameters() if p.dim() == 2 and not p.is_meta]
        floats.append(sum(type(weight) is torch.nn.Parameter for weight in weights))
        return convert(self, *arguments)

    monkeypatch.setattr(loading.Loading, "convert", watched)
    AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=bl.BitlatheConfig())
    assert floats == [0] * 9


@pytest.mark.filterwarnings("error:the checkpoint is missing")
def test_a_checkpoint_loads_under_another_head_and_type(folder):
    assert formats(AutoModel.from_pretrained(folder))["embed_tokens"] == "int8"
    model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.bfloat16)
    assert model(TOKENS).logits.dtype == torch.bfloat16
    assert model.score.weight.requires_grad


def test_casts_and_dequantizing_leave_an_ordinary_model(folder, tmp_path_factory):
    model = bl.load(folder)
    assert model.half()(TOKENS).logits.dtype == torch.float16
    plain = tmp_path_factory.mktemp("plain")
    bl.dequantize(model.float()).save_pretrained(plain)
    assert "quantiz" not in (plain / "config.json").read_text()
    assert same_state(AutoModelForCausalLM.from_pretrained(plain), model)


def test_a_pipeline_generates(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(128)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    bl.save(bl.load(folder), folder, overwrite=True, extras=[tokenizer])
    generate = transformers.pipeline("text-generation", str(folder))
    assert type(generate.model.lm_head) is bl.nn.Linear
    assert (
        len(generate("w5 w6", max_new_tokens=3, min_new_tokens=3)[0]["generated_text"].split("w"))
        == 6
    )


def test_from_pretrained_names_what_is_wrong(folder):
    key = "model.layers.0.mlp.up_proj.weight"
    edit_tensors(folder, lambda tensors: tensors.update({key: tensors[key][:-4]}))
    with pytest.raises(ValueError, match="up_proj.weight: .*size"):
        AutoModelForCausalLM.from_pretrained(folder)
    edit_tensors(folder, lambda tensors: tensors.pop(key))
    for load in (bl.load, AutoModelForCausalLM.from_pretrained):
        with pytest.raises(ValueError, match=f"missing {key}"):
            load(folder)
    with pytest.warns(UserWarning, match="missing layers.0.mlp.up_proj.weight"):
        AutoModel.from_pretrained(folder)
    edit_config(folder, lambda config: config["quantization_config"].update(format_version=99))
    with pytest.raises(ValueError, match="format version 99"):
        AutoModelForCausalLM.from_pretrained(folder)


def test_sizes_that_do_not_match_are_refused_before_they_are_allocated(folder):
    edit_tensors(folder, lambda tensors: tensors.update({"model.norm.weight": torch.ones(5)}))
    with pytest.raises(ValueError, match="model.norm.weight: size mismatch"):
        bl.load(folder)
    edit_config(folder, lambda config: config.update(vocab_size=10**12))
    with pytest.raises(ValueError, match="embed_tokens.weight: size mismatch"):
        bl.load(folder)


def test_millions_of_layers_are_refused_before_one_is_built(folder):
    edit_config(folder, lambda config: config.update(num_hidden_layers=10**7))
    for load in (bl.load, AutoModelForCausalLM.from_pretrained):
        with pytest.raises(ValueError, match="num_hidden_layers = 10,000,000; the limit"):
            load(folder)


def test_a_state_dict_may_stand_in_for_the_files(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    state = load_file(folder / "model.safetensors")
    model = transformers.LlamaForCausalLM.from_pretrained(None, config=config, state_dict=state)
    assert same_state(model, bl.load(folder))


def test_nan_is_named_while_loading(tmp_path):
    model = causal_model()
    model.lm_head.weight.data[0, 0] = torch.nan
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="lm_head: .*NaN"):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=bl.BitlatheConfig())


def test_without_bitlathe_loading_fails(folder, monkeypatch):
    monkeypatch.delitem(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "bitlathe")
    with pytest.raises(RuntimeError, match="mismatch"):
        AutoModelForCausalLM.from_pretrained(folder)


def test_remote_code_runs_only_when_trusted(folder, monkeypatch, tmp_path_factory):
    modules = str(tmp_path_factory.mktemp("modules"))
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", modules)
    marker = folder / "ran"
    (folder / "custom.py").write_text(
        f"import transformers\nopen({str(marker)!r}, 'w').close()\n"
        "class Custom(transformers.LlamaForCausalLM): pass\n"
    )
    code = {"architectures": ["Custom"], "auto_map": {"AutoModelForCausalLM": "custom.Custom"}}
    edit_config(folder, lambda config: config.update(code))
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        bl.load(folder)
    assert not marker.exists()
    monkeypatch.setattr(AutoModelForCausalLM, "register", lambda *_, **__: None)
    assert type(bl.load(folder, trust_remote_code=True)).__name__ == "Custom"


def test_importing_bitlathe_imports_neither_library_but_joins_them_later():
    program = (
        "import sys, bitlathe as bl; bl.BitlatheConfig('int4')\n"
        "assert not {'transformers', 'diffusers', 'torch._dynamo'} & set(sys.modules)\n"
        "from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING\n"
        "assert 'bitlathe' in AUTO_QUANTIZER_MAPPING\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", program], check=True, env=environment)


def test_the_memory_footprint_is_the_packed_size(folder):
    model = pickle.loads(pickle.dumps(bl.load(folder)))
    size = bl.report(model)
    assert model.get_memory_footprint(return_buffers=False) == size.nbytes
    assert bl.load(folder).get_memory_footprint(return_buffers=False) == size.nbytes
    assert bl.dequantize(model).get_memory_footprint(return_buffers=False) == size.float_nbytes


def test_saving_a_float_model_does_not_mark_it_as_quantized(tmp_path):
    model = causal_model()
    bl.save(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    assert "bitlathe" not in (tmp_path / "theirs/config.json").read_text()
    assert same_state(bl.load(tmp_path / "ours"), model)
