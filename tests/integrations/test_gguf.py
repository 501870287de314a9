"""Files that the `gguf` package wrote, against its own decoding."""

import copy
import json
import random
import struct

import pytest
import torch
from typer.testing import CliRunner

import bitlathe as bl
from bitlathe.cli import app
from bitlathe.integrations.importers.gguf.blocks import BLOCK_TYPES
from bitlathe.integrations.importers.gguf.container import open_container
from support.fuzzing import ROUNDS, flipped
from support.gguf_writer import write_gguf
from support.tiny_llama import byte_tokenizer, tiny_llama
from tiny_models import TOKENS, causal_model, error, same_state

EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 3}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
MODELS = {
    "llama": {"attention_bias": True, "tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 3},
    "qwen2": {"rope_parameters": YARN | {"rope_theta": 500.0}, "max_position_embeddings": 256},
    "qwen3": {"head_dim": 32},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "phi3": {},
    "gemma": {"head_dim": 32},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA | {"num_hidden_layers": 6},
    "gpt2": {},
}


def varied(kind):
    """With norms, biases and attention that all matter."""
    model = causal_model(kind, initializer_range=0.15, **MODELS[kind])
    for weight in model.parameters():
        weight.data += (weight.dim() == 1) * 0.2 * torch.randn_like(weight)
    return model


def assert_same_weights(loaded, model):
    for key, expected in model.named_parameters():
        found, allowed = loaded.get_parameter(key).dequantize(), 1e-6 * expected.abs().max().item()
        torch.testing.assert_close(found, expected.detach(), rtol=0, atol=allowed, msg=key)


def decoded(model):
    return bl.dequantize(copy.deepcopy(model))


@pytest.fixture
def reference():
    """These tests are about the numbers, and would otherwise compile kernels for every type."""
    with bl.limit_isa("reference"):
        yield


@pytest.mark.parametrize("type", [*BLOCK_TYPES, "F16", "BF16"])
def test_each_type_keeps_its_weights_and_its_size(reference, type, tmp_path, monkeypatch):
    monkeypatch.setattr("bitlathe.integrations.importers.gguf.model._ROWS_AT_ONCE", 100)
    model = causal_model(hidden_size=256, intermediate_size=512)
    path = write_gguf(model, tmp_path / "model.gguf", type)
    loaded = bl.load(path)
    assert_same_weights(loaded, model)
    assert all(row.scheme for row in bl.report(loaded))
    assert bl.report(loaded).nbytes < 1.02 * path.stat().st_size
    bl.save(loaded, tmp_path / "ours")
    assert same_state(bl.load(tmp_path / "ours"), loaded)


@pytest.mark.parametrize("kind", MODELS)
def test_each_architecture_gives_its_answers(reference, kind, tmp_path):
    model = varied(kind)
    loaded = bl.load(write_gguf(model, tmp_path / "model.gguf", "Q8_0"))
    assert type(loaded) is type(model)
    assert_same_weights(loaded, model)
    assert error(decoded(loaded)(TOKENS).logits, model(TOKENS).logits) < 1e-5


@pytest.mark.parametrize("rule", ["llama3", "longrope"])
def test_rotary_frequencies_that_are_stored_as_a_tensor(rule, tmp_path):
    rope = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= {
        "rope_theta": 5e5,
        "original_max_position_embeddings": 8192 if rule == "llama3" else 16,
    }
    model = causal_model(rope_parameters=rope, max_position_embeddings=1 << 17)
    frequencies = model.model.rotary_emb.inv_freq
    divisors = (5e5 ** -(torch.arange(8) / 8) / frequencies).numpy()
    path = tmp_path / "model.gguf"
    write_gguf(model, path, more=lambda writer: writer.add_tensor("rope_freqs.weight", divisors))
    loaded = bl.load(path)
    assert loaded.config.rope_parameters["rope_type"] == rule
    torch.testing.assert_close(loaded.model.rotary_emb.inv_freq, frequencies, rtol=1e-5, atol=0)


def test_a_split_file(reference, tmp_path):
    write_gguf(model := causal_model(), tmp_path / "model.gguf", "Q4_0", split_max_tensors=5)
    first, second, third = sorted(tmp_path.iterdir())
    for path in (first, second):
        assert_same_weights(bl.load(path), model)
    third.unlink()
    with pytest.raises(FileNotFoundError, match="00003-of-00003.gguf is missing"):
        bl.load(first)
    with pytest.raises(ValueError, match="one of 3 files"):
        bl.load(first.rename(tmp_path / "alone.gguf"))


def test_the_file_alone_is_enough_for_the_commands(tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result

    path = write_gguf(tiny_llama(), tmp_path / "model.gguf", "Q8_0", tokenizer=byte_tokenizer())
    (tmp_path / "notes.txt").write_text("mine")
    written = run("generate", path, "Hi", "-n", 3, "--temperature", 0)
    assert "3 tokens" in written.stderr
    assert json.loads(run("quantize", path, "-o", tmp_path / "out", "--json").stdout)["quantized"]
    assert (
        run("generate", tmp_path / "out", "Hi", "-n", 3, "--temperature", 0).stdout
        == written.stdout
    )
    assert "reference" not in {choice.target for choice in bl.explain(bl.load(path), TOKENS)}
    assert not (tmp_path / "out/notes.txt").exists()


def test_what_cannot_be_held_is_named(tmp_path):
    wide = causal_model(hidden_size=256, intermediate_size=256)
    with pytest.raises(ValueError, match="as IQ2_XXS"):
        bl.load(write_gguf(wide, tmp_path / "type.gguf", "IQ2_XXS"))
    path = write_gguf(causal_model(), tmp_path / "model.gguf")
    data = path.read_bytes()
    for old, new, message in (
        (b"llama", b"rwkv7", "architecture 'rwkv7'"),
        (b"ffn_up.weight", b"ffn_xx.weight", "blk.0.ffn_xx.weight, which the model has no place"),
        (b"block_count\4\0\0\0\1\0\0\0", b"block_count\4\0\0\0\2\0\0\0", "missing model.layers.1"),
        (b"block_count\4\0\0\0\1\0\0\0", b"block_count\4\0\0\0\0\0\0\1", "the limit is 4,096"),
        (b"key_length\4\0\0\0\x10\0\0\0", b"key_length\4\0\0\0\0\0\0\x70", "key_length is"),
    ):
        path.write_bytes(data.replace(old, new))
        with pytest.raises(ValueError, match=message):
            bl.load(path)


def test_damaged_files_are_refused_in_words(tmp_path):
    path = write_gguf(tiny_llama(), tmp_path / "model.gguf", "Q4_0", tokenizer=byte_tokenizer())
    data, chance = path.read_bytes(), random.Random(0)
    header = min(tensor.data.start for tensor in open_container(path).tensors.values())
    for size in (0, 3, 20, header // 2, header, len(data) - 40):
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match="cut short|not a GGUF file"):
            bl.load(path)
    refused = 0
    for _ in range(ROUNDS):
        at = chance.choice([chance.randrange(700), header - chance.randrange(8, 700)])
        lie = struct.pack("<Q", chance.choice([0, 1 << 20, 1 << 31, 1 << 40, 2**64 - 1]))
        path.write_bytes(
            chance.choice([data[:at] + lie + data[at + 8 :], flipped(data, chance, 700)])
        )
        try:
            bl.load(path)
        except ValueError:
            refused += 1
    assert refused > ROUNDS / 2
