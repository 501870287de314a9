import json

import pytest
import torch

TEXT = "Caf\u00e9 [red]one[/red]\nand two\n"


def test_a_saved_folder_and_its_scheme_agree(cli, llama, quantized_llama):
    from_folder, from_scheme, coarser = (
        json.loads(cli("compare", llama, *other, "--tokens", 100, "--json").stdout)["quantized"]
        for other in ([quantized_llama], [], ["--scheme", "int4"])
    )
    for figure in ("bytes", "kl", "perplexity", "top1"):
        assert from_folder[figure] == from_scheme[figure]
    assert 0 < from_scheme["kl"] < coarser["kl"]


def test_perplexity_is_of_the_given_text(cli, llama, make_llama, tokenizer, tmp_path):
    file = tmp_path / "notes.txt"
    file.write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    found = json.loads(cli("compare", llama, "--text", file, "--json").stdout)
    ids = torch.tensor([tokenizer(TEXT.strip()).input_ids])
    expected = make_llama()(ids, labels=ids).loss.exp().item()
    assert found["float"]["perplexity"] == pytest.approx(expected, rel=1e-4)
    assert found["sample"] == f"{ids.numel() - 1} tokens of the given text"


@pytest.mark.parametrize(
    ("content", "cause"),
    [(TEXT.encode("utf-16"), "not UTF-8"), (b" \r\n", "holds no text"), (b"a", "too short")],
)
def test_unusable_text(refusal, llama, tmp_path, content, cause):
    (tmp_path / "notes.txt").write_bytes(content)
    assert cause in refusal("compare", llama, "--text", tmp_path / "notes.txt")


def test_an_encoder_is_compared_by_its_error(cli, bert):
    assert "output error" in cli("compare", bert).stdout


def test_the_two_models_must_belong_together(refusal, llama, bert, quantized_llama):
    assert "different models" in refusal("compare", bert, quantized_llama)
    assert "name the float model" in refusal("compare", quantized_llama, llama)
    assert "not quantized" in refusal("compare", llama, llama)
    assert "leave out --scheme" in refusal("compare", llama, quantized_llama, "--scheme", "int4")
