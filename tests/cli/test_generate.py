import pytest
import torch

import bitlathe as bl


@pytest.mark.parametrize(("options", "seen"), [([], "Q: [b]Hi A:"), (["--raw"], "[b]Hi")])
def test_it_prints_what_the_model_writes(cli, quantized_llama, tokenizer, options, seen):
    ids = torch.tensor([tokenizer(seen).input_ids])
    written = bl.load(quantized_llama).generate(ids, max_new_tokens=6)[0, ids.shape[1] :]
    result = cli("generate", quantized_llama, "[b]Hi", "-n", 6, *options)
    assert result.stdout_bytes.decode() == tokenizer.decode(written) + "\n"


def test_a_float_model_is_quantized_first(cli, llama, quantized_llama):
    sampled = ("Hi", "-n", 8, "--temperature", 1.5, "--seed")
    fresh = cli("generate", llama, *sampled, 1)
    assert "Quantizing to int8" in fresh.stderr
    assert fresh.stdout == cli("generate", quantized_llama, *sampled, 1).stdout
    assert fresh.stdout != cli("generate", quantized_llama, *sampled, 2).stdout


def test_it_stops_at_the_end_of_the_context(cli, refusal, quantized_llama):
    assert "\n4 tokens in" in cli("generate", quantized_llama, "x" * 60, "--raw").stderr
    assert "context of 64" in refusal("generate", quantized_llama, "x" * 64, "--raw")


def test_refusals(refusal, bert, quantized_llama, saved, make_llama):
    assert "BertModel" in refusal("generate", bert, "Hi")
    assert "empty" in refusal("generate", quantized_llama, "")
    assert "already quantized" in refusal("generate", quantized_llama, "Hi", "--scheme", "int4")
    assert "no tokenizer" in refusal("generate", saved(make_llama()), "Hi")
